"""The `train image-text` and `train multilingual` commands."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from dali_pipes.cli.train import Config, Demo, Out, needing_extra, train
from dali_pipes.trainers.flags import with_flags
from dali_pipes.trainers.image_text.settings import CaptionSettings, ImageTextSettings
from dali_pipes.trainers.multilingual.settings import MultilingualSettings

Captions = Annotated[
    list[Path] | None,
    typer.Argument(help="One or more caption files, a folder, or tars.", metavar="[CAPTIONS]..."),
]


@train.command("image-text")
@with_flags(ImageTextSettings)
def image_text(
    data: Captions = None, out: Out = None, config: Config = None, demo: Demo = False, **flags: Any
) -> None:
    """Train two towers on images and their captions, with InfoNCE or CN-InfoNCE."""
    _train(ImageTextSettings, "ImageTextContrast", data, out, config, demo, flags)


@train.command()
@with_flags(MultilingualSettings)
def multilingual(
    data: Captions = None, out: Out = None, config: Config = None, demo: Demo = False, **flags: Any
) -> None:
    """Train a fusion encoder on images with captions in several languages."""
    _train(MultilingualSettings, "MultilingualContrast", data, out, config, demo, flags)


def _train(
    kind: type[CaptionSettings],
    name: str,
    data: list[Path] | None,
    out: Path | None,
    config: Path | None,
    demo: bool,
    flags: dict[str, Any],
) -> None:
    if demo and (data or config):
        raise ValueError("--demo makes its own data and settings; leave out CAPTIONS and --config")
    if not demo and (out is None or not (data or config)):
        raise ValueError("give CAPTIONS and --out FOLDER, or try --demo")
    settings = None if demo else kind.load(config, **flags, **({"data": data} if data else {}))
    with needing_extra():
        method = getattr(import_module(f"dali_pipes.trainers.{kind.trainer}.method"), name)
        if settings is None:
            from dali_pipes.trainers.image_text.demo import run_demo

            folder = Path("runs", f"{kind.trainer.replace('_', '-')}-demo")
            run_demo(kind, method, out or folder, flags)
        else:
            from dali_pipes.trainers.loop import fit

            fit(method, settings, out)
