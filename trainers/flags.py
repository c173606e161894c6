"""Turns a settings class into a command's flags, so that each setting is written once."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from dali_pipes.trainers.settings import Settings

Command = Callable[..., None]


def with_flags(settings: type[Settings]) -> Callable[[Command], Command]:
    """Give a typer command one flag for each field that is not already among its parameters.

    The command takes them as `**flags`, and gets only those that the user typed. Whatever else is
    None is left out too, so that a TOML file or a preset can supply it.
    """

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters
        own = [p for p in parameters.values() if p.kind is not p.VAR_KEYWORD]
        # A trainer's fields before the loop's, and those before the machine's.
        owners = [inspect.get_annotations(base) for base in settings.__mro__]
        names = dict.fromkeys(name for fields in owners for name in fields)
        added = [
            _flag(name, settings.model_fields[name])
            for name in names
            if name in settings.model_fields and name not in parameters
        ]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            command(**{k: v for k, v in values.items() if v is not None or k in parameters})

        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in own + added}
        return run

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    default = field.default
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else str(default)
    option = typer.Option(
        help=field.description,
        show_default=False if field.is_required() or default is None else shown,
    )
    annotation = Annotated[_plain(field.annotation) | None, option]  # type: ignore[valid-type]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _plain(annotation: Any) -> Any:
    """The type without None and without pydantic's checks, as typer wants it."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return _plain(next(argument for argument in arguments if argument is not NoneType))
    if origin in (tuple, list):
        return origin[tuple(map(_plain, arguments))]
    return annotation if origin is Literal or annotation in (bool, int, float, Path) else str
