"""Small videos of the awkward sorts that real collections hold, each with its right answers.

They are written with the `ffmpeg` program when first asked for, once in a process.
"""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.awkward.catalogue import BROKEN, INTACT

__all__ = ["BROKEN", "INTACT", "path_of"]


@cache
def _folder() -> Path:
    folder = tempfile.mkdtemp(prefix="awkward-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def path_of(name: str) -> Path:
    """The file, which no test may change."""
    path = _folder() / name
    (INTACT | BROKEN)[name].write(path, path_of)
    return path
