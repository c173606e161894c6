"""Opening users' files, and hearing what FFmpeg says about them."""

import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar

import av

from dali_pipes.errors import BrokenFile

MAX_SIDE = 8192
"""The largest width or height of a video, in pixels."""

RETRY_SECONDS = (0.05, 0.25, 1.0, 3.0)
_LASTING = {errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG}

T = TypeVar("T")


class Location(NamedTuple):
    """Where a video's bytes are: a whole file, or `size` bytes from `offset` in a tar."""

    path: str
    offset: int = 0
    size: int = -1


def open_container(file: Any, options: Any = None) -> Any:
    """Open a path or a file for reading, whatever the encoding of its tags."""
    # PyAV 18 fails on tags that are not UTF-8 unless told not to, and 19 refuses the keyword.
    lenient: Any = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    return av.open(file, "r", options=options, **lenient)


def retrying(read: Callable[[], T]) -> T:
    """Call `read` again, after a pause, while it fails with an I/O error that may pass."""
    for pause in RETRY_SECONDS:
        try:
            return read()
        except OSError as error:
            if error.errno in _LASTING:
                raise
        time.sleep(pause)
    return read()


class MediaFile:
    """A read-only view of one `Location`, which FFmpeg can use as a file."""

    def __init__(self, location: Location) -> None:
        began = time.perf_counter()
        # Without O_NONBLOCK, a named pipe would wait here for ever.
        self._descriptor = os.open(location.path, os.O_RDONLY | os.O_NONBLOCK)
        self._start, self._position = location.offset, 0
        self._error: OSError | None = None
        try:
            status = os.fstat(self._descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise BrokenFile("not a regular file")
        except BaseException:
            os.close(self._descriptor)
            raise
        self.size = status.st_size if location.size < 0 else location.size
        self.modified_ns = status.st_mtime_ns
        self.seconds = time.perf_counter() - began
        """Spent opening and reading so far."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
        if self._error:  # whatever FFmpeg made of the missing bytes, the file is not at fault
            raise self._error

    def read_at(self, offset: int, count: int) -> bytes:
        began, count = time.perf_counter(), min(count, self.size - offset)
        data = os.pread(self._descriptor, count, self._start + offset) if count > 0 else b""
        self.seconds += time.perf_counter() - began
        return data

    def read(self, count: int) -> bytes:
        try:
            data = b"" if self._error else self.read_at(self._position, count)
        except OSError as error:
            self._error, data = error, b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if not 0 <= position < 1 << 62:
            return -errno.EINVAL
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    @contextmanager
    def demuxer(self) -> Iterator[tuple[Any, av.VideoStream]]:
        """Open the container and pick its video. FFmpeg's errors become `BrokenFile`."""
        if not self.size:
            raise BrokenFile("the file is empty")
        self._position = 0
        # With no protocol allowed, a playlist or a reference cannot open anything else.
        options = {"protocol_whitelist": "none", "max_pixels": str(MAX_SIDE**2), "threads": "1"}
        try:
            container = open_container(self, options)
        except av.FFmpegError as error:
            raise BrokenFile("not a video, or its header is missing or damaged") from error
        try:
            cover = av.stream.Disposition.attached_pic
            videos = [each for each in container.streams.video if not each.disposition & cover]
            if not videos:
                raise BrokenFile("no video stream")
            best = container.streams.best("video")
            stream = best if best in videos else videos[0]
            assert isinstance(stream, av.VideoStream)
            if stream.codec_context is None:
                raise BrokenFile("FFmpeg has no decoder for its video")
            yield container, stream
        except av.FFmpegError as error:
            raise BrokenFile(f"damaged: {error.strerror}") from error
        finally:
            container.close()


_log_lock = threading.Lock()
_levels: list[int] = []  # one for each listener
_former_settings: tuple[int | None, bool] = (None, True)


@contextmanager
def complaints(level: int = av.logging.ERROR) -> Iterator[list[tuple[int, str, str]]]:
    """Collect FFmpeg's messages on this thread, as (level, source, text). Milder ones may come too.

    Some damage is reported in the log alone. PyAV's log settings are the whole process's, so they
    are put back as soon as no thread is listening.
    """
    global _former_settings
    with _log_lock:
        if not _levels:
            _former_settings = av.logging.get_level(), av.logging.get_skip_repeated()
        _levels.append(level)
        _set_logging()
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        with _log_lock:
            _levels.remove(level)
            _set_logging()


def _set_logging() -> None:
    level, skip_repeated = _former_settings
    av.logging.set_level(max(level or 0, *_levels) if _levels else level)
    av.logging.set_skip_repeated(skip_repeated and not _levels)


def _forget_listeners() -> None:
    """A forked child has none of its parent's other threads, one of which may hold the lock."""
    global _log_lock
    _log_lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_listeners)
