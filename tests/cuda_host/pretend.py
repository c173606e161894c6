"""Runs the GPU branch of our own Python on the CPU, with the kernel on the host shim."""

import threading
from types import SimpleNamespace

import torch

from dali_pipes.kernels import cuda
from dali_pipes.loaders import pair
from dali_pipes.render.devices import CudaRenderer
from tests import cuda_host


def pretend_gpu(monkeypatch):
    """Make `device="cpu"` loaders use `CudaRenderer`. Return a record of what it asked of CUDA."""
    calls = SimpleNamespace(launches=[], waits=[], recorded=[], pinned=0)
    kernel, empty = cuda_host.build(cuda.SOURCE, "render"), torch.empty

    def run_kernel(_, grid, threads, arguments, device):
        calls.launches.append(grid)
        kernel(grid, threads, arguments)

    def unpinned(*args, pin_memory=False, **kwargs):
        calls.pinned += pin_memory
        return empty(*args, **kwargs)

    def event(blocking):
        note = lambda: calls.waits.append(threading.current_thread())  # noqa: E731
        return SimpleNamespace(record=lambda stream: None, synchronize=note)

    monkeypatch.setattr(cuda, "run_kernel", run_kernel)
    monkeypatch.setattr(cuda, "_kernel", lambda: None)
    monkeypatch.setattr(pair, "renderer_for", CudaRenderer)
    monkeypatch.setattr(torch, "empty", unpinned)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, _: calls.recorded.append(t.shape))
    monkeypatch.setattr(torch.cuda, "Event", event)
    for name in ("Stream", "set_device", "set_stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, **kwargs: None)
    return calls
