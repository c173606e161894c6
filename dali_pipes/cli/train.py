"""The `train`, `evaluate` and `embed` commands."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dali_pipes.atomic import replacing
from dali_pipes.errors import DataError
from dali_pipes.trainers.flags import with_flags
from dali_pipes.trainers.settings import EmbedSettings, EvaluateSettings
from dali_pipes.trainers.video.settings import VideoSettings

if TYPE_CHECKING:
    from dali_pipes.trainers.run import Run

FORMAT_VERSION = 1  # of evaluations.jsonl and of the features' file
_TRAIN_EXTRA = {"matplotlib", "tensorboard", "timm", "tomli_w", "torchvision"}

Out = Annotated[Path | None, typer.Option(help="The run's folder. The same command resumes it.")]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings. Flags override it.")]
Demo = Annotated[bool, typer.Option("--demo", help="Train on generated data and plot the result.")]
RunFolder = Annotated[Path, typer.Argument(help="A folder that `dali-pipes train` wrote.")]

train = typer.Typer(help="Train a model.", no_args_is_help=True)


@train.command()
@with_flags(VideoSettings)
def video(
    data: Annotated[Path | None, typer.Argument(help="A folder, a list file or a tar.")] = None,
    out: Out = None,
    config: Config = None,
    demo: Demo = False,
    **flags: Any,
) -> None:
    """Pre-train a video encoder, without labels, on four views of each video."""
    if demo:
        if data is not None or config is not None:
            raise ValueError("--demo makes its own data and settings; leave out DATA and --config")
        with needing_extra():
            from dali_pipes.trainers.video.demo import run_demo

            run_demo(out or Path("runs/video-demo"), flags)
        return
    if out is None or (data is None and config is None):
        raise ValueError("give DATA and --out FOLDER, or try --demo")
    settings = VideoSettings.load(config, **flags, **({"data": data} if data else {}))
    with needing_extra():
        from dali_pipes.trainers.loop import fit
        from dali_pipes.trainers.video.method import VideoContrast

        fit(VideoContrast, settings, out)


@with_flags(EvaluateSettings)
def evaluate(run: RunFolder, **flags: Any) -> None:
    """Score a run on --test. Prints JSON, and adds it to the run's evaluations.jsonl."""
    settings = EvaluateSettings.parse(flags)
    from dali_pipes.trainers.distributed import rank
    from dali_pipes.trainers.run import Run

    with needing_extra():
        scores = _commands(Run(run)).evaluate(Run(run), settings)
    if rank() == 0:
        print(json.dumps(scores, indent=2))
        record = {"version": FORMAT_VERSION, "settings": settings.plain(), "scores": scores}
        with (run / "evaluations.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")


@with_flags(EmbedSettings)
def embed(
    run: RunFolder,
    data: Annotated[Path, typer.Argument(help="What to embed: a folder, a list file or a tar.")],
    out: Annotated[Path, typer.Option(help="The .npz file to write.")],
    **flags: Any,
) -> None:
    """Write a run's features for each sample of DATA."""
    settings = EmbedSettings.parse(flags)
    if out.suffix.lower() != ".npz" or out.is_dir():
        raise ValueError(f"--out must name an .npz file, got {out}")
    import numpy as np

    from dali_pipes.trainers.distributed import rank
    from dali_pipes.trainers.logs import say
    from dali_pipes.trainers.run import Run

    commands = _commands(Run(run))
    out.parent.mkdir(parents=True, exist_ok=True)
    with needing_extra():
        arrays = commands.embed(Run(run), data, settings)
    if rank() == 0:
        with replacing(out) as file:
            np.savez(file, allow_pickle=False, version=FORMAT_VERSION, **arrays)
        say(f"Wrote {out}: " + ", ".join(f"{name} {a.shape}" for name, a in arrays.items()))


def _commands(run: "Run") -> ModuleType:
    """The module with `evaluate(run, settings)` and `embed(run, data, settings)` for a run."""
    package = f"dali_pipes.trainers.{run.trainer}"
    try:
        return import_module(f"{package}.commands")
    except ModuleNotFoundError as error:
        if error.name not in (package, f"{package}.commands"):
            raise
        raise DataError(f"{run.folder} is from an unknown trainer, {run.trainer!r}") from None


@contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _TRAIN_EXTRA:
            raise
        raise ValueError(
            f"{error.name} is missing; in the checkout: pip install '.[train]'"
        ) from None
