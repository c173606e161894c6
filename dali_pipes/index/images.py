"""Indexes an image as a video of one frame."""

import io
import re
import zlib
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image

from dali_pipes.decode import ffmpeg
from dali_pipes.decode.images import FORMATS
from dali_pipes.errors import BrokenFile
from dali_pipes.index.entry import PACKET, Entry, Format, Stream
from dali_pipes.media import MediaFile

MAX_PIXELS = 100_000_000
MAX_BYTES = 1 << 29

_FOR_DALI = {"JPEG": "jpeg", "MPO": "jpeg", "PNG": "png", "WEBP": "webp"}
_JPEG_DAMAGE = re.compile(r"error (dc|y=|count)|overread|bad vlc")


def scan_image(file: MediaFile, decode: bool = False) -> Entry:
    """The stream's `codec` is "other" for what Pillow must decode on DALI's behalf."""
    if not 0 < file.size <= MAX_BYTES:
        raise BrokenFile(
            f"the file is over {MAX_BYTES >> 20} MiB" if file.size else "the file is empty"
        )
    data = file.read_at(0, file.size)
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        (width, height), codec = image.size, _FOR_DALI.get(image.format or "", "other")
        if width * height > MAX_PIXELS:
            raise BrokenFile(f"it is {width}×{height}; the limit is {MAX_PIXELS:,} pixels")
        if codec != "jpeg":
            codec = "other" if getattr(image, "is_animated", False) else codec
            image.load()
            width, height = image.size
        if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
    except Image.UnidentifiedImageError as error:
        raise BrokenFile("not an image, or its header is damaged") from error
    except Image.DecompressionBombError as error:
        raise BrokenFile(f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BrokenFile(f"truncated or damaged: {error}") from error
    if codec == "jpeg":
        _check_jpeg(data)

    upright = Format(width, height, "rgb24", 0, 0, 0, False)
    stream = Stream(codec, "", "", "", 0, 0, upright, False, False, False, 1.0)
    packets, zero = (
        np.array([(0, len(data), zlib.crc32(data), 0, 0)], PACKET),
        np.zeros(1, np.int32),
    )
    return Entry(stream, packets, zero, zero, 1.0, np.zeros(0), "direct", "")


def _check_jpeg(data: bytes) -> None:
    """Libjpeg, in DALI as in Pillow, decodes past damage and tells no one. FFmpeg does tell."""

    def on_damage(_: int, text: str) -> None:
        if _JPEG_DAMAGE.search(text):
            raise BrokenFile(f"truncated or damaged: {text}")

    decoder: Any = ffmpeg.configure(av.CodecContext.create("mjpeg", "r"))
    decoder.options |= {"lowres": "3", "max_pixels": str(2 * MAX_PIXELS)}
    for _ in ffmpeg.play(
        decoder, [av.Packet(memoryview(data + bytes(64))[: len(data)])], on_damage, open_keys=False
    ):
        pass
