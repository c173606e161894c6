"""The `demo` and `preview` commands."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dali_pipes import presets
from dali_pipes.cli import options
from dali_pipes.recipe import TileNoise

Out = Annotated[Path, typer.Option(help="The picture to write.")]
Recipe = Literal[
    "quadruple",
    "speed-negative",
    "noisy-positive",
    "two-views",
    "two-speeds",
    "kinetics",
    "something-something",
    "evaluation",
]

_DEMO_SECONDS = 3


def demo(
    path: options.SourceOrNone = None,
    out: Out = Path("views.png"),
    device: options.Device = "auto",
    decoder: options.Decoder = "auto",
) -> None:
    """Run the loader for a few seconds, and draw the four views."""
    from dali_pipes import VideoPairLoader, synthetic

    with tempfile.TemporaryDirectory() as scratch:
        settings: dict[str, Any] = {"device": device, "decoder": decoder, "drop_last": False}
        if path is None:
            print("No PATH was given, so making eight H.264 videos of 320×240.")
            path = str(synthetic.write_scenes(Path(scratch, "videos")))
            settings["index"] = Path(scratch, "index")
        print("Starting. The first run on a machine also compiles the kernel.")
        _draw(path, out, 1, settings)
        with VideoPairLoader(path, batch_size=8, **settings) as loader:
            began = time.perf_counter()
            while time.perf_counter() - began < _DEMO_SECONDS:
                for batch in loader:  # noqa: B007
                    if time.perf_counter() - began > _DEMO_SECONDS:
                        break
            stats, kernel = loader.stats(), "CUDA" if loader.device.type == "cuda" else "Numba"
        print(f"{loader}\n{batch}\nkernel: {kernel}\n{stats}\nWrote {out}")


def preview(
    path: options.Source,
    out: Out = Path("views.png"),
    recipe: Annotated[Recipe, typer.Option(help="A preset.")] = "quadruple",
    videos: Annotated[int, typer.Option(min=1, max=16, help="How many to draw.")] = 2,
    frames: int = 16,
    size: Annotated[str, typer.Option(help="One number, or HEIGHT,WIDTH.")] = "112",
    strides: str = "2,4",
    fps: float | None = None,
    tiles: Annotated[str, typer.Option(help="One number, or ROWS,COLUMNS.")] = "3",
    weight: Annotated[str, typer.Option(help="The noise's: one number, or LOW,HIGH.")] = "0.1,0.5",
    augment: bool = True,
    single_shot: bool = False,
    seed: int = 0,
    device: options.Device = "auto",
    decoder: options.Decoder = "auto",
    root: options.Root = None,
    split: options.Split = None,
    columns: options.Columns = None,
    classes: options.Classes = None,
    encoding: options.Encoding = None,
) -> None:
    """Draw the views that some settings make of your videos."""
    name = recipe.replace("-", "_")
    settings: dict[str, Any] = {"views": getattr(presets, name.upper(), None)}
    settings = settings if settings["views"] else getattr(presets, name)()
    noise = TileNoise(_numbers("--tiles", tiles), weight=_numbers("--weight", weight))
    settings["views"] = [replace(view, noise=view.noise and noise) for view in settings["views"]]
    settings |= {} if augment else {"augment": None}
    settings |= {
        "frames": frames,
        "size": _numbers("--size", size),
        "strides": _numbers("--strides", strides),
        "fps": fps,
        "single_shot": single_shot,
        "seed": seed,
        "device": device,
        "decoder": decoder,
        "drop_last": False,
    }
    _draw(
        path, out, videos, settings | options.list_options(root, split, columns, classes, encoding)
    )
    print(f"Wrote {out}")


def _numbers(name: str, text: str) -> Any:
    try:
        values = tuple(
            int(each) if each.strip().isdigit() else float(each) for each in text.split(",")
        )
    except ValueError:
        raise ValueError(f"{name} must be numbers parted by commas; got {text!r}") from None
    return values if len(values) > 1 else values[0]


def _draw(path: str, out: Path, videos: int, settings: dict[str, Any]) -> None:
    import torch

    from dali_pipes import VideoPairLoader
    from dali_pipes.picture import draw_batch

    with VideoPairLoader(path, max(videos, 3), dtype=torch.uint8, prefetch=1, **settings) as loader:
        batch = next(iter(loader))
    out.parent.mkdir(parents=True, exist_ok=True)
    draw_batch(batch, range(len(batch))[-videos:]).save(out)
