"""How the loader's rate grows with threads and ranks, and how long a real step waits for it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from joblib import cpu_count

from dali_pipes.benchmarks.runner import Runner
from dali_pipes.benchmarks.work import CONTENDERS, Work


def _rate(work: Work, processes: int, threads: int, seconds: float) -> float:
    """Videos a second of several loaders that run at once."""
    with ExitStack() as stack, ThreadPoolExecutor(processes) as pool:
        runners = [
            stack.enter_context(closing(Runner(CONTENDERS[work.kind][0]))) for _ in range(processes)
        ]

        def timed(batches: int) -> float:
            count = batches * work.batch_size
            passes = pool.map(lambda runner: runner.run(count)["seconds"], runners)
            return count * processes / max(passes)

        for runner in runners:
            runner.build(work, threads)
        timed(3)
        rate = timed(2)
        return timed(max(round(rate * seconds / processes / work.batch_size), 2))


def scaling(work: Work, seconds: float) -> list[dict[str, Any]]:
    """One process with more and more threads; then the same cores split among more processes."""
    cores = cpu_count()
    counts = sorted({min(2**power, cores) for power in range(cores.bit_length() + 1)})
    layouts = [(1, threads) for threads in counts] + [
        (ranks, cores // ranks) for ranks in counts[1:4]
    ]
    return [
        {
            "ranks": ranks,
            "threads a rank": threads,
            "videos/s": round(_rate(work, ranks, threads, seconds), 1),
        }
        for ranks, threads in layouts
    ]


def training(work: Work, seconds: float, threads: int | None = None) -> list[dict[str, Any]]:
    """Train on quadruples: R3D-18 in bfloat16 on a GPU, or the tiny encoder on a CPU."""
    import torch

    from dali_pipes import VideoPairLoader
    from dali_pipes.trainers import quadruple_loss
    from dali_pipes.trainers.video.encoders import build_encoder

    gpu = work.device != "cpu"
    torch.backends.cudnn.benchmark = True
    name = "r3d_18" if gpu else "tiny"
    model = build_encoder(name).to(work.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    repeats = -(-1000 * work.batch_size // len(work.paths))
    settings: dict[str, Any] = {"size": work.size, "frames": work.frames, "device": work.device}
    with VideoPairLoader(
        work.paths, work.batch_size, repeats=repeats, threads=threads, **settings
    ) as loader:
        for step, batch in enumerate(loader):
            with torch.autocast(loader.device.type, torch.bfloat16, enabled=gpu):
                embeddings = model(batch.clips.flatten(0, 1)).unflatten(0, batch.valid.shape)
            loss = quadruple_loss(embeddings, valid=batch.valid)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()  # so that waiting for data is time in which the GPU is idle
            if step == 3:  # by now what was prefetched during start-up is used up
                before, began = loader.stats(), time.perf_counter()
            elif step > 8 and time.perf_counter() - began > seconds:
                break
        elapsed, after = time.perf_counter() - began, loader.stats()
    return [
        {
            "model": name,
            "threads": after.threads,
            "videos/s": round((after.videos - before.videos) / elapsed, 1),
            "share waiting": round((after.waited_seconds - before.waited_seconds) / elapsed, 3),
        }
    ]
