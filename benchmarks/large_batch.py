"""Peak memory of one training step as the batch grows, with and without gradient caching.

python -m dali_pipes.benchmarks.large_batch
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Annotated

import typer

VIEWS = 4


def measure_step(
    encoder: str, videos: int, frames: int, size: int, chunk_size: int | None, device: str
) -> float:
    """The peak MB of a step: clips, activations and gradients, but not weights or libraries.

    Call it in a new process: the peak of resident memory cannot be reset.
    """
    import torch

    from dali_pipes.trainers import GradientCache, quadruple_loss
    from dali_pipes.trainers.video.encoders import build_encoder

    def peak_bytes() -> int:
        if device == "cuda":
            torch.cuda.synchronize()
            return torch.cuda.max_memory_allocated()
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    model = build_encoder(encoder).to(device)
    # What torch imports on a first backward pass would otherwise pad the small batch's figure.
    torch.ones(1, requires_grad=True).clone().backward(torch.ones(1))
    before = peak_bytes()
    clips = torch.randn(videos * VIEWS, 3, frames, size, size, device=device)
    cache = GradientCache(model, chunk_size) if chunk_size else None
    loss = quadruple_loss((cache or model)(clips).unflatten(0, (videos, VIEWS)))
    if cache:
        cache.backward(loss)
    else:
        loss.backward()
    return (peak_bytes() - before) / 1e6


def main(
    encoder: Annotated[str, typer.Option(help="As in `dali-pipes train video`.")] = "s3d",
    videos: Annotated[int, typer.Option(min=1, help="The small batch; the large is 8×.")] = 2,
    chunk_size: Annotated[int, typer.Option(min=1, help="Clips in a chunk.")] = 8,
    plain: Annotated[bool, typer.Option(help="Measure without caching too.")] = True,
    frames: int = 8,
    size: int = 112,
    device: str = "cpu",
) -> None:
    """Print a table. Each cell is one step in a process of its own."""
    print(f"| | {videos} videos | {8 * videos} videos | Memory grows by |\n|---|---|---|---|")
    for chunk in (None, chunk_size) if plain else (chunk_size,):
        name = f"Chunks of {chunk} clips" if chunk else "Plain"
        cells = []
        for count in (videos, 8 * videos):
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
                job = pool.submit(measure_step, encoder, count, frames, size, chunk, device)
                cells.append(job.result())
        figures = " | ".join(f"{mb:,.0f} MB" for mb in cells)
        print(f"| {name} | {figures} | {cells[1] / cells[0] - 1:.0%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
