"""The `dali-pipes` command. Each command imports what it needs when it runs."""

import sys
import warnings
from collections.abc import Callable

import typer

from dali_pipes.cli import (
    bench,
    data,
    doctor,
    image_text,  # noqa: F401  (it adds its commands to `train`)
    look,
    retrieval,
    train,
)

app = typer.Typer(
    help="A fast data loader for contrastive video training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(train.train, name="train")
_COMMANDS: list[Callable[..., None]] = [
    look.demo,
    look.preview,
    data.index,
    data.prepare,
    bench.bench,
    doctor.doctor,
    train.evaluate,
    train.embed,
    retrieval.search,
    retrieval.select_pairs,
]
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        app(prog_name="dali-pipes")
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
