"""The `bench` command."""

from importlib import util
from pathlib import Path
from typing import Annotated

import typer

from dali_pipes import checks
from dali_pipes.cli import options

WORKLOADS = (
    "quadruple",
    "clip",
    "video-text",
    "image-text",
    "operators",
    "scaling",
    "training",
    "index",
)


def bench(
    path: options.SourceOrNone = None,
    workloads: Annotated[str, typer.Option(help="Some of: " + ", ".join(WORKLOADS))] = "quadruple",
    size: Annotated[int, typer.Option(min=8)] = 112,
    frames: Annotated[int, typer.Option(min=2)] = 16,
    batch_size: Annotated[int, typer.Option(min=1)] = 8,
    device: options.Device = "auto",
    peers: Annotated[
        str | None,
        typer.Option(help="Words of their names, such as torchcodec,decord. Default: all."),
    ] = None,
    files: Annotated[
        int, typer.Option(min=2, help="Videos to take from PATH; 8× for images.")
    ] = 32,
    repeats: Annotated[int, typer.Option(min=1, help="Timed passes of each contender.")] = 3,
    seconds: Annotated[float, typer.Option(min=0, help="The length of a pass.")] = 3,
    target_rate: Annotated[float, typer.Option(min=0, help="To estimate a cluster for.")] = 2000,
    out: Annotated[Path, typer.Option(help="The folder for the table, JSON and plot.")] = Path(
        "runs/bench"
    ),
    root: options.Root = None,
    split: options.Split = None,
    columns: options.Columns = None,
    classes: options.Classes = None,
    encoding: options.Encoding = None,
) -> None:
    """Time the loader beside every peer that is installed, on the same work."""
    chosen = [
        checks.one_of("--workloads", each.strip(), WORKLOADS) for each in workloads.split(",")
    ]
    for module in ("matplotlib", "psutil"):
        if not util.find_spec(module):
            raise ValueError(f"{module} is missing; in the checkout, run: pip install '.[bench]'")
    from rich.console import Console
    from rich.text import Text

    from dali_pipes.benchmarks import suite
    from dali_pipes.benchmarks.work import Work
    from dali_pipes.render.devices import choose_device

    with Console(stderr=True).status("Starting", refresh_per_second=1) as status:
        suite.run(
            path,
            chosen,
            Work("quadruple", [], size, frames, batch_size, str(choose_device(device))),
            out=out,
            files=files,
            peers=None if peers is None else [each.strip() for each in peers.split(",")],
            repeats=repeats,
            seconds=seconds,
            target_rate=target_rate,
            say=lambda text: status.update(Text(text)),
            options=options.list_options(root, split, columns, classes, encoding),
        )
