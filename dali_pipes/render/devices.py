"""Where a loader's tensors live and its kernel runs."""

import math
import os
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes import checks
from dali_pipes.decode.pictures import Pictures, packed_planes
from dali_pipes.kernels import cpu, cuda
from dali_pipes.kernels.launch import Launch

_ALIGNMENT = 64
_SPARE_BUFFERS = 2


class Renderer(Protocol):
    """All but `hand_over` are called by worker threads."""

    device: torch.device
    kernel: str

    def enter_thread(self) -> None:
        """Point the calling thread at the device, before anything else."""

    def new_clips(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A batch's tensor, which the caller may keep."""

    def adopt(self, pictures: Pictures) -> Pictures:
        """Bring decoded planes to the device."""

    def run(self, launch: Launch) -> None:
        """Run the kernel to its end, after which its sources may be freed."""

    def hand_over(self, tensors: Iterable[torch.Tensor]) -> None:
        """Make finished tensors the caller's."""


def choose_device(device: str | torch.device) -> torch.device:
    """Resolve "auto" and a bare "cuda" to this rank's GPU, without creating a context on any."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = device.type if isinstance(device, torch.device) else str(device).partition(":")[0]
    if kind not in ("cpu", "cuda"):
        checks.refuse("device", device, "'auto', 'cpu', 'cuda' or 'cuda:N'")
    chosen = torch.device(device)
    if kind == "cpu":
        return chosen
    count = torch.cuda.device_count()
    if (chosen.index or 0) >= count:
        checks.refuse("device", device, f"'cpu' or one of the {count} GPUs that torch sees")
    if chosen.index is not None:
        return chosen
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", current or int(os.environ.get("LOCAL_RANK", 0)) % count)


def renderer_for(device: torch.device) -> Renderer:
    return CudaRenderer(device) if device.type == "cuda" else CpuRenderer()


class CpuRenderer:
    device = torch.device("cpu")
    kernel = "numba"

    def __init__(self) -> None:
        self._spare: list[NDArray[np.uint8]] = []

    def new_clips(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Faulting in fresh pages costs more than the kernel, so memory is used again, but only
        after the last tensor that shares it has gone."""
        size = math.prod(shape) * dtype.itemsize
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = np.empty(0, np.uint8)
        if len(buffer) < size + _ALIGNMENT:
            buffer = np.empty(size + _ALIGNMENT, np.uint8)
        start = -buffer.ctypes.data % _ALIGNMENT
        lent = buffer[start : start + size]
        weakref.finalize(lent, CpuRenderer._take_back, weakref.ref(self), buffer).atexit = False
        return torch.frombuffer(lent, dtype=dtype).view(shape)

    @staticmethod
    def _take_back(reference: Any, buffer: NDArray[np.uint8]) -> None:
        if (self := reference()) and len(self._spare) < _SPARE_BUFFERS:
            self._spare.append(buffer)

    def run(self, launch: Launch) -> None:
        cpu.render(launch)

    def adopt(self, pictures: Pictures) -> Pictures:
        return pictures

    def enter_thread(self) -> None: ...

    def hand_over(self, tensors: Iterable[torch.Tensor]) -> None: ...


class CudaRenderer:
    """Everything runs on one stream of its own. Only worker threads ever wait for it."""

    kernel = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # High priority: decoded frames are held until the kernel has had its turn.
        self._stream = torch.cuda.Stream(device, priority=-1)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(self._stream)

    def new_clips(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def adopt(self, pictures: Pictures) -> Pictures:
        """Upload planes in one copy, with rows aligned for the kernel's word reads."""
        if pictures.on_gpu:
            return pictures
        shapes = pictures.plane_shapes[: 3 if pictures.step == 1 else 1]
        strides = -(-shapes[:, 1] // 16) * 16
        offsets = np.cumsum([0, *(shapes[:, 0] * strides)])
        starts = np.arange(len(pictures.frames)) * offsets[-1]

        def planes_at(address: int) -> NDArray[np.int64]:
            planes = packed_planes(address + starts, strides[0])
            if pictures.step == 1:
                planes[:, 0], planes[:, 1] = (address + starts)[:, None] + offsets[:3], strides
            return planes

        staged = torch.empty(len(starts) * int(offsets[-1]), dtype=torch.uint8, pin_memory=True)
        cpu.copy_planes(planes_at(staged.data_ptr()), pictures.planes, shapes)
        uploaded = staged.to(self.device, non_blocking=True)
        return replace(pictures, planes=planes_at(uploaded.data_ptr()), owner=uploaded, on_gpu=True)

    def run(self, launch: Launch) -> None:
        cuda.render(launch, self.device)
        done = torch.cuda.Event(blocking=True)  # sleeps, where the default would spin on a core
        done.record(self._stream)
        done.synchronize()

    def hand_over(self, tensors: Iterable[torch.Tensor]) -> None:
        # Otherwise torch would give their memory to our stream while the caller's still reads it.
        stream = torch.cuda.current_stream(self.device)
        for tensor in tensors:
            tensor.record_stream(stream)
