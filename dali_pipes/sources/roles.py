"""What a column can mean, the names that each meaning goes by, and the `columns=` keyword."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from dali_pipes.sources.options import Columns

_TIME_UNITS = ("", "s", "sec", "secs", "seconds", "time", "times", "timestamp")
PATH_NAMES = (
    *("path", "filename", "filepath", "file", "video", "videopath", "videofile", "videofilename"),
    *("videoname", "clip", "clippath", "clipname", "image", "imagepath", "imagename"),
)
ID_NAMES = ("videoid", "youtubeid", "clipid", "imageid", "id")
NAMES = {
    "path": PATH_NAMES + ID_NAMES,
    "label": (
        *("label", "labels", "labelid", "class", "classid", "classname", "labelname", "classes"),
        *("category", "action", "activity", "target", "tag"),
    ),
    "caption": (
        *("caption", "captions", "sentence", "sentences", "text", "description", "title"),
        *("prompt", "txt"),
    ),
    "start": (*(f"start{unit}" for unit in _TIME_UNITS), "timestart", "begin"),
    "end": (*(f"end{unit}" for unit in _TIME_UNITS), "timeend", "stop"),
    "split": ("split", "subset"),
    "language": ("language", "lang", "locale"),
    "group": ("translationid", "translationgroup"),
    "target": (),
}
"""Each role's usual column names as `fold` writes them, the most telling first."""

SKIP = "-"


def fold(name: object) -> str:
    """Drop what varies between spellings of a name: `File Name` and `file_name` are one."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


@dataclass(frozen=True)
class Roles:
    """What the user said about the columns: by position, by name, or nothing."""

    order: tuple[str, ...] = ()
    """A role or `SKIP` for each column. A last role of "labels" takes all remaining cells."""
    named: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The columns of some roles. No columns turns a role off."""

    @classmethod
    def parse(cls, columns: Columns | None) -> "Roles":
        """Check the value of `columns=`. Its string forms serve command lines."""
        if columns is None:
            return cls()
        order: tuple[str, ...] = ()
        named: dict[str, tuple[str, ...]] = {}
        if isinstance(columns, str) and "=" in columns:
            for role, _, name in (part.partition("=") for part in columns.split(",")):
                named[role.strip()] = named.get(role.strip(), ()) + ((name,) if name else ())
        elif isinstance(columns, Mapping):
            for role, names in columns.items():
                named[role] = (names,) if isinstance(names, str) else tuple(names or ())
        else:
            parts = columns.split(",") if isinstance(columns, str) else columns
            order = tuple((part or "").strip() or SKIP for part in parts)
        if set(order) - {*NAMES, "labels", SKIP} or named.keys() - NAMES.keys():
            raise ValueError(
                f"columns={columns!r} has an unknown role; the roles are {', '.join(NAMES)}, "
                f"and by position also labels and {SKIP!r} for a column to leave out"
            )
        if (order and order.count("path") != 1) or len(named.get("path", ("",))) != 1:
            raise ValueError(f"columns={columns!r} must give exactly one column the role path")
        return cls(order, named)
