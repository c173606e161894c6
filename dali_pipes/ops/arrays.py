"""Torch, CuPy and NumPy arrays, seen alike: their memory, their device and their stream."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dali_pipes import checks
from dali_pipes.kernels.mix_task import CODES, Strided

# Looking a dtype up is many times quicker than asking for its name.
_NAMES = {getattr(torch, name): name for name in CODES}
_NAMES |= {np.dtype(name): name for name in CODES if name != "bfloat16"}
_HUGE_PAGES = 1 << 22  # bytes from which NumPy asks the system for them
_CPU = torch.device("cpu")


class Home(NamedTuple):
    """Whose array it is, and where it lives."""

    library: Literal["torch", "cupy", "numpy"]
    device: torch.device

    def __str__(self) -> str:
        return f"a {self.library} array on {self.device}"

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        if self.library == "numpy":
            return np.empty(shape, dtype)
        if self.library == "cupy":
            return sys.modules["cupy"].empty(shape, dtype)
        element = getattr(torch, dtype)
        size = math.prod(shape) * element.itemsize
        if size < _HUGE_PAGES or self.device != _CPU:
            return torch.empty(shape, dtype=element, device=self.device)
        # Faulting in torch's small pages would take longer than the kernel does.
        return torch.frombuffer(np.empty(size, np.uint8), dtype=element).view(shape)

    def current(self) -> AbstractContextManager[Any]:
        """Make this device, and the stream that its library is using, torch's current ones."""
        if self.device.type != "cuda":
            return nullcontext()
        if self.library == "torch":
            return torch.cuda.device(self.device)
        stream = sys.modules["cupy"].cuda.get_current_stream(self.device.index)
        return on_stream(self.device, stream.ptr)


def home_of(array: object) -> Home | None:
    if isinstance(array, torch.Tensor):
        return Home("torch", array.device)
    if isinstance(array, np.ndarray):
        return Home("numpy", _CPU)
    cupy = sys.modules.get("cupy")  # whoever holds one of its arrays has imported it
    if cupy and isinstance(array, cupy.ndarray):
        return Home("cupy", torch.device("cuda", array.device.id))
    return None


@contextmanager
def on_stream(device: torch.device, handle: int) -> Iterator[None]:
    """Have torch, and so our kernels, use another library's CUDA stream."""
    with torch.cuda.device(device):
        stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            yield


def dtype_of(name: str, array: Any) -> str:
    known = _NAMES.get(array.dtype)
    if known is None:
        own = getattr(array.dtype, "name", str(array.dtype))
        return checks.one_of(f"the dtype of {name}", own, CODES)
    return known


def strided(array: Any, name: str = "an array") -> Strided:
    dtype, size = dtype_of(name, array), array.itemsize
    if isinstance(array, torch.Tensor):
        strides = tuple([step * size for step in array.stride()])
        return Strided(array.data_ptr(), dtype, size, tuple(array.shape), strides, array)
    if not array.dtype.isnative:  # as 16-bit PGM and FITS files are read
        array = array.astype(dtype)
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return Strided(address, dtype, size, array.shape, array.strides, array)
