"""DALI pipelines that worker threads take turns with."""

import queue
from collections.abc import Callable, Sequence
from typing import Any

import torch

MOST_ON_A_GPU = 8  # an H100 has seven NVDEC engines and seven for JPEG
THREADS_ON_A_GPU = 4


class Pipelines:
    """Copies of one graph, each built when it is first needed."""

    def __init__(
        self, device: torch.device, batch_size: int, graph: Callable[[str], Sequence[Any]]
    ) -> None:
        """`graph` takes the decoder's device, "mixed" or "cpu", and returns the outputs."""
        self._device, self._batch_size, self._graph = device, batch_size, graph
        self.gpu = device.type == "cuda"
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(MOST_ON_A_GPU if self.gpu else 1024):
            self._idle.put(None)

    def run(self, **inputs: Any) -> Sequence[Any]:
        """The outputs, ordered on torch's current stream. One bad sample fails them all."""
        pipeline, healthy = self._idle.get(), None
        try:
            pipeline = pipeline or self._build()
            stream = torch.cuda.current_stream(self._device).cuda_stream if self.gpu else None
            outputs = pipeline.run(stream, **inputs)
            healthy = pipeline
        finally:
            self._idle.put(healthy)  # a pipeline that has failed may never work again
        return outputs

    def _build(self) -> Any:
        from nvidia.dali import Pipeline

        pipeline = Pipeline(
            batch_size=self._batch_size,
            num_threads=THREADS_ON_A_GPU if self.gpu else 1,
            device_id=self._device.index if self.gpu else None,
            prefetch_queue_depth=1,
            exec_dynamic=True,  # outputs are the caller's, and outlive the next run
        )
        with pipeline:
            pipeline.set_outputs(*self._graph("mixed" if self.gpu else "cpu"))
        pipeline.build()
        return pipeline


def gist(error: Exception) -> str:
    """DALI's messages begin with where the operator was made, and end with a stack trace."""
    text = str(error).rpartition("encountered:")[2].strip()
    return text.partition("\n")[0][:200].rstrip(" :") or type(error).__name__
