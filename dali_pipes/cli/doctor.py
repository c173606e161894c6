"""The `doctor` command: what is installed, and whether each decoder and kernel is right."""

import ctypes
import platform
import tempfile
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import typer

_FAMILIES = {  # each may be installed only once, for its builds share a folder
    "nvidia-dali-cuda": "nvidia-dali-cuda120",
    "cupy": "cupy-cuda12x",
}
_OTHERS = ("dali-pipes", "torch", "numpy", "numba", "av")
_TOLERANCE = 6  # levels of 255; a wrong frame is off by 12, and a wrong colour matrix by more
_FRAMES = 16
_KERNELS = {"cpu": "Numba", "cuda": "CUDA"}
_CODECS = {"libx264": "H.264", "libx265": "HEVC", "libvpx-vp9": "VP9"}


def doctor() -> None:
    """Print versions and the GPU, check each decoder and kernel, and say how to mend faults."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    installed = {
        each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()
    }
    for name in sorted(installed):
        if name in _OTHERS or name.startswith((*_FAMILIES, "nvidia-cuda-nvrtc")):
            print(f"{name} {installed[name]}")
    problems = [*installation_problems(installed), *_run_checks()]
    for problem in problems:
        print(f"PROBLEM  {problem}")
    if problems:
        raise typer.Exit(1)
    print("All is well.")


def installation_problems(installed: dict[str, str]) -> Iterator[str]:
    for prefix, usual in _FAMILIES.items():
        found = sorted(name for name in installed if name.startswith(prefix))
        if not found:
            yield f"{usual} is missing. Run: pip install {usual}"
        elif len(found) > 1:
            yield (
                f"{' and '.join(found)} overwrite each other. "
                f"Run: pip uninstall {' '.join(found)}, then install the one for your CUDA"
            )
    lacking = {"nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"} - installed.keys()
    if "cupy-cuda12x" in installed and lacking:
        yield f"CuPy cannot compile. Run: pip install {' '.join(sorted(lacking))}"
    yield from (
        f"{name} is missing. Run: pip install {name}"
        for name in _OTHERS[1:]
        if name not in installed
    )


def _run_checks() -> Iterator[str]:
    try:
        import av
        import torch
    except ImportError as error:
        yield f"{error.name} cannot be imported: {error}"
        return
    print(f"FFmpeg {av.ffmpeg_version_info}")
    checks = [("cpu", "ffmpeg", "libx264"), ("cpu", "dali", "libvpx-vp9")]
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        print(f"GPU: {torch.cuda.device_count()} × {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB")
        checks += [("cuda", "ffmpeg", "libx264")]
        checks += [("cuda", "dali", codec) for codec in _CODECS]
        if not _loads("libnvcuvid.so.1"):
            yield (
                "NVDEC's libnvcuvid.so.1 is missing, so FFmpeg will decode. Install the driver's "
                "decode library; in a container, set "
                "NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
            )
    elif Path("/proc/driver/nvidia").exists():
        yield (
            f"there is an NVIDIA driver, but torch (CUDA {torch.version.cuda}) sees no GPU. Check "
            "CUDA_VISIBLE_DEVICES, and install a torch whose CUDA is no newer than nvidia-smi shows"
        )
    else:
        print("GPU: none, so FFmpeg and the Numba kernel will do the work")

    for device, decoder, codec in checks:
        title = f"{decoder} decoder and {_KERNELS[device]} kernel, on {_CODECS[codec]}"
        try:
            error_levels = known_answer_error(device, decoder, codec)
            if error_levels > _TOLERANCE:
                raise ValueError(f"pixels are off by {error_levels:.0f} levels")
            print(f"ok       {title}", flush=True)
        except Exception as error:
            yield f"{title}: {error}"


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def known_answer_error(device: str, decoder: Any, codec: str) -> float:
    """Load videos whose flat colours tell their frames' numbers. Return the worst error."""
    import numpy as np
    import torch

    from dali_pipes import VideoPairLoader
    from dali_pipes.synthetic import write_video

    steps = 12 * np.arange(_FRAMES)
    colours = np.array(
        [[30 + steps, 220 - steps, 0 * steps + blue] for blue in (40, 200)], np.uint8
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", "FFmpeg decodes")
        for video, each in enumerate(colours):
            frames = (np.broadcast_to(colour, (180, 340, 3)) for colour in each.T)
            quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
            write_video(Path(folder, f"{video}.mp4"), frames, 25, codec, crf=8, **quiet)
        settings: dict[str, Any] = {
            "frames": 3,
            "size": 24,
            "augment": None,
            "mean": 0,
            "std": 1 / 255,
        }
        with VideoPairLoader(
            folder,
            2,
            device=device,
            decoder=decoder,
            index=Path(folder, ".index"),
            rank=0,
            world_size=1,
            **settings,
        ) as loader:
            batch = next(iter(loader)).to("cpu")
    table = torch.from_numpy(colours).float().transpose(1, 2)
    expected = table[batch.video[:, None, None], batch.frame_index]
    noise = table[batch.donor_video, batch.donor_frame][:, :, None]
    expected = torch.lerp(expected, noise, batch.noise_weight[..., None, None])
    return float((batch.clips - expected.transpose(2, 3)[..., None, None]).abs().max())
