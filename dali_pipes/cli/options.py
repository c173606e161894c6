"""Arguments and options that several commands take."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from dali_pipes import checks
from dali_pipes.parallel import launched_share
from dali_pipes.sources import ListOptions

SOURCE_HELP = "A folder, a list or annotation file, or tar shards."
_LISTS = "Reading a list"

Source = Annotated[str, typer.Argument(help=SOURCE_HELP, metavar="PATH")]
SourceOrNone = Annotated[
    str | None, typer.Argument(help=f"{SOURCE_HELP} Default: generated videos.", metavar="[PATH]")
]
Root = Annotated[
    Path | None, typer.Option(help="Where its paths start from.", rich_help_panel=_LISTS)
]
Split = Annotated[str | None, typer.Option(help="The part to take.", rich_help_panel=_LISTS)]
Columns = Annotated[
    str | None,
    typer.Option(help="Each column's role, as path,label,start,end.", rich_help_panel=_LISTS),
]
Classes = Annotated[
    Path | None, typer.Option(help="A file of class names.", rich_help_panel=_LISTS)
]
Encoding = Annotated[str | None, typer.Option(help="If it is not UTF-8.", rich_help_panel=_LISTS)]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Decoder = Annotated[Literal["auto", "dali", "ffmpeg"], typer.Option(help="What decodes.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")]
Share = Annotated[
    str | None,
    typer.Option(metavar="I/N", help="Do part I of N, from 0. Default: from torchrun or srun."),
]


def list_options(
    root: Path | None,
    split: str | None,
    columns: str | None,
    classes: Path | None,
    encoding: str | None,
) -> ListOptions:
    return ListOptions(root=root, split=split, columns=columns, classes=classes, encoding=encoding)


def share_of(text: str | None) -> tuple[int, int]:
    if text is None:
        return launched_share()
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        checks.refuse("--share", text, "I/N with I below N, such as 0/4")
    return int(match[1]), int(match[2])
