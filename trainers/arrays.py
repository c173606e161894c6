"""Users' own features, read from an .npz file."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_pipes.errors import DataError

VERSION = 1


class Arrays:
    """The arrays of one file, checked as they are taken. Nothing in it is unpickled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                self.arrays: dict[str, NDArray[Any]] = {k: np.asarray(v) for k, v in arrays.items()}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(
                f"{path} is not an .npz file of numbers and strings (dtype=str): {error}"
            ) from error
        if (version := self.arrays.pop("version", np.array(VERSION)).tolist()) != VERSION:
            raise DataError(f"{path} has version {version}; this release reads {VERSION}")

    def features(self, name: str, dimensions: Collection[int] = (2,)) -> Tensor:
        """A finite float32 array, with rows first."""
        if name not in self.arrays:
            raise DataError(f"{self.path} has no array {name!r}; it has {', '.join(self.arrays)}")
        array = self.arrays[name]
        if array.dtype.kind not in "fiub" or array.ndim not in dimensions or not array.size:
            raise self.wrong(name, f"numbers in {' or '.join(map(str, dimensions))} dimensions")
        values = torch.from_numpy(array.astype(np.float32, copy=False))
        if not (finite := values.flatten(1).isfinite().all(1)).all():
            raise DataError(
                f"{self.path}: row {int(finite.byte().argmin())} of {name} is not finite"
            )
        return values

    def strings(self, name: str, count: int) -> list[str] | None:
        """An optional array with a name or a text for each of `count` rows."""
        if name not in self.arrays:
            return None
        if self.arrays[name].shape != (count,):
            raise self.wrong(name, f"{count} strings")
        return self.arrays[name].astype(str).tolist()

    def positions(self, name: str, shape: tuple[int, ...], below: int) -> Tensor:
        """Row numbers, from 0."""
        array = self.arrays[name]
        whole = array.shape == shape and array.dtype.kind in "iu"
        if not whole or (array.size and not 0 <= array.min() <= array.max() < below):
            raise self.wrong(name, f"whole numbers from 0 to {below - 1}, of shape {shape}")
        return torch.from_numpy(array.astype(np.int64))

    def wrong(self, name: str, wanted: str) -> DataError:
        """The error for an array that is not what is `wanted`."""
        array = self.arrays[name]
        return DataError(f"{self.path}: {name} must be {wanted}; got {array.dtype} {array.shape}")
