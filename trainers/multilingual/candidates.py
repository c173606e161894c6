"""Drawing an anchor, its positives in other languages, and negatives in each positive's."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dali_pipes.errors import DataError
from dali_pipes.trainers.image_text.corpus import Corpus, language_of
from dali_pipes.trainers.multilingual.settings import MultilingualSettings

_TRIES = 4
"""Captions drawn for each negative that is wanted, since some turn out to be the image's own."""


class Drawn(NamedTuple):
    """R rows, one for each positive of each image."""

    image: Tensor
    """(R,) positions in the corpus."""
    texts: Tensor
    """(R, 2 + K) positions in its `texts`: the anchor, the positive, the negatives."""
    valid: Tensor
    """(R, 2 + K) False where no negative was found."""
    strict: Tensor
    """(R,) True where the positive translates the anchor."""


class Candidates:
    """The strict and weak pairs of a corpus."""

    def __init__(self, corpus: Corpus, settings: MultilingualSettings) -> None:
        self.corpus, self.settings = corpus, settings
        self._pools = {language: rows.numpy() for language, rows in corpus.languages.items()}
        self._ids, self._firsts = corpus.text_ids.numpy(), corpus.firsts.tolist()
        self._kinds = {"all": (True, False), "strict": (True,), "weak": (False,)}[settings.pairs]
        kinds = [list(self._anchors(self._facts(image))) for image in range(len(corpus.paths))]
        self.images = torch.tensor([image for image, own in enumerate(kinds) if own])
        """(n,) those that have a pair of a wanted kind."""
        self.counts = Counter("strict" if kind else "weak" for own in kinds for kind in own)
        """How many images have each kind."""
        if not len(self.images):
            wanted = "captions in two languages"
            wanted = wanted if settings.pairs == "all" else f"a {settings.pairs} pair of {wanted}"
            raise DataError(
                f"no image has {wanted}; the languages found are {', '.join(corpus.languages)}. "
                "Give a column for each language (en, de), which makes translations, a language "
                "column, or a file for each (captions_de.csv)"
            )

    def draw(self, images: Tensor, random: np.random.Generator) -> Drawn:
        """`settings.positives` rows for each of `images` (B,), in their order."""
        settings, rows, valid, strict = self.settings, [], [], []
        for image in images.tolist():
            facts, first = self._facts(image), self._firsts[image]
            anchors = self._anchors(facts)
            both = len(anchors) == 2
            kind = random.random() < settings.strict_share if both else next(iter(anchors))
            anchor = random.choice(anchors[kind])
            language, group = facts[anchor]
            partners = [
                i for i, f in enumerate(facts) if f[0] != language and (f[1] == group) == kind
            ]
            for positive in np.resize(random.permutation(partners), settings.positives):
                pool = self._pools[facts[positive][0]]
                tries = min(len(pool), _TRIES * settings.negatives + len(facts))
                others = random.choice(pool, tries, replace=False)
                own = self._ids[first : first + len(facts)]
                others = others[(self._ids[others, None] != own).all(1)][: settings.negatives]
                missing = settings.negatives - len(others)
                rows.append([first + anchor, first + positive, *others, *[first] * missing])
                valid.append([True] * (2 + len(others)) + [False] * missing)
                strict.append(bool(kind))
        repeated = images.repeat_interleave(settings.positives)
        return Drawn(repeated, *(torch.from_numpy(np.array(x)) for x in (rows, valid, strict)))

    def _facts(self, image: int) -> list[tuple[str, object]]:
        """The language and group of each caption. One with no translation is a group of its own."""
        captions, first = self.corpus.captions[image], self._firsts[image]
        ids = self._ids[first : first + len(captions)].tolist()
        keys = list(zip(map(language_of, captions), ids, strict=True))
        groups = [getattr(caption, "group", None) for caption in captions]
        # Two files may hold one caption, and only one of them say what it translates.
        known = {key: group for key, group in zip(keys, groups, strict=True) if group is not None}
        pairs = zip(keys, groups, strict=True)
        return [(key[0], known.get(key, key) if group is None else group) for key, group in pairs]

    def _anchors(self, facts: list[tuple[str, object]]) -> dict[bool, list[int]]:
        """The captions that have a partner, by whether it is strict."""
        alike = Counter(facts)
        languages, groups = Counter(f[0] for f in facts), Counter(f[1] for f in facts)
        anchors: dict[bool, list[int]] = {}
        for caption, fact in enumerate(facts):
            translations = groups[fact[1]] - alike[fact]
            partners = {True: translations, False: len(facts) - languages[fact[0]] - translations}
            for kind in self._kinds:
                if partners[kind]:
                    anchors.setdefault(kind, []).append(caption)
        return anchors
