"""`evaluate` and `embed` for a multilingual run."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dali_pipes.errors import DataError
from dali_pipes.trainers.image_text import uses
from dali_pipes.trainers.multilingual.fusion import Fusion
from dali_pipes.trainers.multilingual.matching import fit_matcher, retrieval_by_language
from dali_pipes.trainers.multilingual.settings import MultilingualSettings
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.settings import EmbedSettings, EvaluateSettings


def embed(run: Run, data: Path, asked: EmbedSettings) -> dict[str, NDArray[Any]]:
    """See `uses.embed`."""
    return uses.embed(uses.load(Fusion, MultilingualSettings, run, asked), data, asked)


def evaluate(run: Run, asked: EvaluateSettings) -> dict[str, Any]:
    """A fitted head if --train has targets, and otherwise retrieval. Rank 0 has the scores."""
    model = uses.load(Fusion, MultilingualSettings, run, asked)
    test = uses.read(model, asked.test, asked, asked.split)
    if asked.train:
        train = uses.read(model, asked.train, asked, asked.train_split)
    else:
        train = model.corpus(model.settings.data, split=model.settings.split)
        model.keep(train.texts)  # Training left them in the cache.
    scores: dict[str, Any] = {"test_images": len(test.paths)}
    if asked.train and (uses.has_targets(train) or not train.texts):
        return scores | {"head": uses.head_scores(model, train, test, run, asked)}
    if not test.texts:
        raise DataError(f"{asked.test} has no captions to retrieve; a head needs --train")
    matcher = fit_matcher(model, train)
    return scores | {"retrieval": retrieval_by_language(model, matcher, test, asked.gallery)}
