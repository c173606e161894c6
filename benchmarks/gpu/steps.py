"""The GPU script's own steps. Each prints its tables, and raises if a check fails."""

import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from joblib import cpu_count

from dali_pipes import VideoPairLoader, synthetic
from dali_pipes.benchmarks import scaling
from dali_pipes.benchmarks.compare import compare
from dali_pipes.benchmarks.gpu import kernel as kernel_benchmark
from dali_pipes.benchmarks.suite import Results, frame_size
from dali_pipes.benchmarks.work import Work
from dali_pipes.decode import pipelines
from dali_pipes.loaders.routing import TOLERANCE
from dali_pipes.prepare import prepare

_ENCODERS: dict[str, dict[str, Any]] = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"speed": 8},
}


class Steps:
    def __init__(self, device: str, out: Path, videos: str, results: Results) -> None:
        self._device, self._gpu, self._results = device, device != "cpu", results
        self._scratch, self._videos = out / "videos", videos
        self._seconds = 2.0 if self._gpu else 0.2
        # On a CPU, DALI decodes only VP9, and only when asked.
        self._codecs = list(_ENCODERS) if self._gpu else ["libvpx-vp9"]
        self._load = partial(
            VideoPairLoader, device=device, decoder="auto" if self._gpu else "dali"
        )

    def _made(self, codec: str, size: tuple[int, int], frames: int) -> list[str]:
        paths = [self._scratch / f"{codec}-{size[1]}x{size[0]}-{frames}-{n}.mp4" for n in range(2)]
        self._scratch.mkdir(parents=True, exist_ok=True)
        for seed, path in enumerate(paths):
            if not path.exists():
                synthetic.write_video(
                    path, synthetic.scene(seed, frames, size), 30, codec, **_ENCODERS[codec]
                )
        return list(map(str, paths))

    def _clips(self, size: tuple[int, int]) -> dict[str, list[str]]:
        """H.264 clips of one frame size, as they are and prepared."""
        paths = (
            [
                str(each)
                for each in sorted(Path(self._videos).rglob("*.mp4"))
                if frame_size(each) == size
            ]
            if self._videos
            else []
        )
        origin = "real" if len(paths) > 1 else "generated"
        paths = paths if len(paths) > 1 else self._made("libx264", size, 300 if self._gpu else 64)
        name = f"{origin} {size[1]}×{size[0]}"
        folder = self._scratch.with_name(f"prepared-{origin}-{size[0]}")
        prepare(paths, folder)
        return {name: paths, f"{name}, prepared": sorted(map(str, folder.rglob("*.mp4")))}

    def _rate(self, paths: list[str], **settings: Any) -> dict[str, Any]:
        """Videos a second, the cores that they kept busy, and NVDEC's use."""
        size, samples = 16 if self._gpu else 2, []
        with self._load(paths, size, repeats=50_000 // len(paths), **settings) as loader:
            batches = iter(loader)
            for _ in range(2 + loader.stats().threads // size * 2):
                next(batches)
            count, began, cpu = 0, time.perf_counter(), time.process_time()
            while (elapsed := time.perf_counter() - began) < self._seconds:
                count += len(next(batches))
                samples.append(_nvdec_percent(self._device))
            cores = (time.process_time() - cpu) / elapsed
        return {
            "videos/s": round(count / elapsed, 1),
            "cores": round(cores, 1),
            "NVDEC %": sum(samples) // len(samples),
        }

    def decoders(self) -> None:
        """DALI serves what it should, with FFmpeg's pixels, when sizes and codecs are mixed."""
        sizes = [(256, 340), (256, 352), (360, 640), (368, 640)] + [(1080, 1920)] * self._gpu
        paths = [
            path for codec in self._codecs for size in sizes for path in self._made(codec, size, 40)
        ]
        settings: dict[str, Any] = {
            "frames": 8,
            "mean": 0,
            "std": 1 / 255,
            "augment": None,
            "repeats": 2,
        }
        ours = self._load(paths, 2 * len(paths), **settings)
        (found,), (expected,) = (
            ours,
            self._load(paths, 2 * len(paths), decoder="ffmpeg", **settings),
        )
        errors = (found.clips - expected.clips).abs().mean((2, 4, 5)).amax((1, 2))
        rows = [
            {
                "file": path.name,
                "levels from FFmpeg, worst frame": round(float(errors[found.video == n].max()), 2),
            }
            for n, path in enumerate(ours.paths)
        ]
        self._results.add_table("DALI against FFmpeg", rows)
        self._results.say(str(ours.stats()))
        assert "ffmpeg" not in ours.stats().files_by_decoder, "FFmpeg served some files"
        assert errors.max() < TOLERANCE, "the decoders disagree"

    def sessions(self) -> None:
        """Whether a stream of partial macroblocks costs more, and a sample's least cost."""
        codec = self._codecs[0]
        rows = [
            {"clips": f"{width}×256, {frames} frames"}
            | self._rate(self._made(codec, (256, width), frames), frames=min(frames, 16))
            for width, frames in ((352, 64), (340, 64), (352, 1))
        ]
        self._results.add_table("NVDEC sessions", rows)

    def kernel(self) -> None:
        self._results.add_table("The kernel", kernel_benchmark.measure(self._device))

    def tuning(self) -> None:
        """Pipelines against threads, and then the split between NVDEC and the cores."""
        for size in [(256, 340)] + [(720, 1280)] * self._gpu:
            paths = (
                next(iter(self._clips(size).values()))
                if self._gpu
                else self._made("libvpx-vp9", size, 64)
            )
            rows: list[dict[str, Any]] = []
            for most, each in itertools.product((1, 4, 8, 14) if self._gpu else [1], (1, 4)):
                pipelines.MOST_ON_A_GPU, pipelines.THREADS_ON_A_GPU = most, each
                rows.append(
                    {"pipelines": most, "their threads": each, "ffmpeg_share": 0.0}
                    | self._rate(paths)
                )
            best = max(rows, key=lambda row: row["videos/s"])
            pipelines.MOST_ON_A_GPU, pipelines.THREADS_ON_A_GPU = (
                best["pipelines"],
                best["their threads"],
            )
            many = self._links(paths, 64)  # a share is of files
            for share in (0.25, 0.5, 0.75, 1.0):
                rows.append(best | {"ffmpeg_share": share} | self._rate(many, ffmpeg_share=share))
            self._results.add_table(f"Tuning at {size[1]}×{size[0]}", rows)

    def _links(self, paths: list[str], count: int) -> list[str]:
        links = [self._scratch / f"link{n}-{Path(paths[0]).name}" for n in range(count)]
        self._scratch.mkdir(parents=True, exist_ok=True)
        for link, path in zip(links, itertools.cycle(paths)):
            if not link.exists():
                link.symlink_to(Path(path).absolute())
        return list(map(str, links))

    def peers(self) -> None:
        peers = ["torchcodec tuned", "GPU augmentation", "CUDA", "PyNv", "DALI stock"]
        for shape in [(256, 340)] + [(720, 1280)] * self._gpu:
            for (name, paths), size in itertools.product(
                self._clips(shape).items(), (112, 224) if self._gpu else [32]
            ):
                work = Work("quadruple", paths, size, batch_size=4, device=self._device)
                self._results.add_comparison(
                    compare(
                        f"{name}, size {size}", work, peers=peers, repeats=2, seconds=self._seconds
                    )
                )

    def training(self) -> None:
        rows = []
        for name, paths in self._clips((256, 340)).items():
            work = Work("quadruple", paths, 112, batch_size=64, device=self._device)
            work = work if self._gpu else replace(work, size=32, batch_size=2)
            for threads in sorted({min(8, cpu_count()), cpu_count()}):
                rows.append({"clips": name} | scaling.training(work, 3 * self._seconds, threads)[0])
        self._results.add_table("Training", rows)


def _nvdec_percent(device: str) -> int:
    """-1 where it cannot be read."""
    try:
        import pynvml

        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(
            f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        )
        return pynvml.nvmlDeviceGetDecoderUtilization(card)[0]
    except Exception:
        return -1


if __name__ == "__main__":
    step, on, folder, real = sys.argv[1:]
    run: Callable[[], None] = getattr(
        Steps(on, Path(folder), real, Results(Path(folder, step), on)), step
    )
    run()
