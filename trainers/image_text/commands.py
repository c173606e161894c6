"""`evaluate` and `embed` for an image-text run."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dali_pipes.errors import DataError
from dali_pipes.trainers.image_text import uses
from dali_pipes.trainers.image_text.corpus import Corpus
from dali_pipes.trainers.image_text.settings import ImageTextSettings
from dali_pipes.trainers.image_text.towers import Towers
from dali_pipes.trainers.ranking import retrieval_scores
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.settings import EmbedSettings, EvaluateSettings


def embed(run: Run, data: Path, asked: EmbedSettings) -> dict[str, NDArray[Any]]:
    """See `uses.embed`."""
    return uses.embed(uses.load(Towers, ImageTextSettings, run, asked), data, asked)


def evaluate(run: Run, asked: EvaluateSettings) -> dict[str, Any]:
    """Retrieval in each language and, with --train, a fitted head. Rank 0 has the scores."""
    model = uses.load(Towers, ImageTextSettings, run, asked)
    test = uses.read(model, asked.test, asked, asked.split)
    if not (test.texts or asked.train):
        raise DataError(
            f"{asked.test} gives this run no captions to retrieve; a head needs --train"
        )
    scores: dict[str, Any] = {"test_images": len(test.paths)}
    if test.texts:
        scores["retrieval"] = retrieval_by_language(model, test)
    if asked.train:
        train = uses.read(model, asked.train, asked, asked.train_split)
        scores["head"] = uses.head_scores(model, train, test, run, asked)
    return scores


def retrieval_by_language(model: Towers, corpus: Corpus) -> dict[str, dict[str, float]]:
    """`retrieval_scores` of each language's captions, among all the images."""
    images, texts = model.embed_images(corpus.features), model.embed_texts(corpus.texts)
    images, texts = images.to(model.device), texts.to(model.device)
    return {
        language: {"captions": len(rows)}
        | retrieval_scores(
            images, texts[rows], corpus.owner[rows], text_ids=corpus.text_ids[rows], item="image"
        )
        for language, rows in corpus.languages.items()
    }
