"""The language of a caption, from the name of its column or file, and what it translates."""

import re
import zlib
from collections.abc import Iterable, Sequence
from itertools import chain

from dali_pipes.sources.catalog import Caption
from dali_pipes.sources.roles import NAMES

_KNOWN = (
    "ar arabic, bg bulgarian, bn bengali, ca catalan, cs czech cz, da danish, de german, el greek, "
    "en english, es spanish, et estonian, fa persian, fi finnish, fr french, he hebrew, hi hindi, "
    "hr croatian, hu hungarian, id indonesian, it italian, ja japanese jp, ko korean, "
    "lt lithuanian, lv latvian, ms malay, nl dutch, no norwegian nb, pl polish, pt portuguese, "
    "ro romanian, ru russian, sk slovak, sl slovenian, sr serbian, sv swedish, sw swahili, "
    "ta tamil, te telugu, th thai, tl tagalog, tr turkish, uk ukrainian, ur urdu, vi vietnamese, "
    "zh chinese cn"
)
_CODES = {name: names[0] for names in map(str.split, _KNOWN.split(",")) for name in names}
# In a name, `id` and `no` far more often stand for a number.
_IN_NAME = "|".join(name for name in _CODES if name not in ("id", "no"))
_LANGUAGE = rf"({_IN_NAME})(?:[-_](?:cn|tw|hk|hans|hant|us|gb|br|pt|de|fr|es|mx))?"
_TEXT = "|".join(NAMES["caption"])
_COLUMN = re.compile(rf"(?:(?:{_TEXT})[\W_]+)?{_LANGUAGE}(?:[\W_]+(?:{_TEXT}))?", re.I)
_FILE = re.compile(rf"(?:^|[._ -]){_LANGUAGE}$", re.I)


def language_code(name: str) -> str | None:
    """One spelling for each language: `de` for `German` and `de-AT`. Any other stays, as `yo`."""
    name = re.split(r"[-_]", name.strip().casefold())[0]
    return _CODES.get(name, name) or None


def column_language(name: str) -> str | None:
    """The language of a column called `de`, `German`, `caption_de` or `de_text`."""
    match = _COLUMN.fullmatch(name.strip())
    return language_code(match[1]) if match else None


def file_language(name: str) -> str | None:
    """The language that ends a name such as `captions_de` or `train.de`."""
    match = _FILE.search(name)
    return language_code(match[1]) if match else None


def group_of(*texts: str) -> int:
    """A group's number. It comes from text, so that files read together need no renumbering."""
    return zlib.crc32("\n".join(texts).encode(errors="replace"))


def in_languages(
    cells: Sequence[tuple[str, ...]], languages: Sequence[str | None], translated: bool = True
) -> tuple[str, ...]:
    """The captions of one row, whose cells each have a language.

    Single captions in different languages translate each other. Of lists, nothing says which do.
    """
    parallel = translated and len(set(languages)) == len(languages) and max(map(len, cells)) == 1
    group = group_of(*chain(*cells)) if parallel and sum(map(len, cells)) > 1 else None
    pairs = zip(cells, languages, strict=True)
    return tuple(chain(*(tagged(cell, language, group) for cell, language in pairs)))


def tagged(
    captions: Iterable[str],
    language: str | None = None,
    group: int | None = None,
    target: str | None = None,
) -> tuple[str, ...]:
    """The captions, with these facts added where they have none of their own."""
    facts = {"language": language, "group": group, "target": target}
    if all(fact is None for fact in facts.values()):
        return tuple(captions)

    def tag(text: str) -> Caption:
        own = {name: fact for name in facts if (fact := getattr(text, name, None)) is not None}
        return Caption(text, **facts | own)  # type: ignore[arg-type]

    return tuple(map(tag, captions))
