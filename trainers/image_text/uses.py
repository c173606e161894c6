"""`embed` and the fitted head of `evaluate`, for either kind of model."""

from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes.atomic import replacing
from dali_pipes.errors import DataError
from dali_pipes.sources.tables import numbered_lines, open_text
from dali_pipes.trainers.distributed import join_ranks, rank
from dali_pipes.trainers.image_text.corpus import Corpus, language_of
from dali_pipes.trainers.image_text.embedder import Embedder
from dali_pipes.trainers.image_text.heads import Floats, Head
from dali_pipes.trainers.image_text.settings import CaptionSettings
from dali_pipes.trainers.logs import say
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.settings import EmbedSettings, EvaluateSettings

HEAD_VERSION = 1
M = TypeVar("M", bound=Embedder)


def load(model: type[M], settings: type[CaptionSettings], run: Run, asked: EmbedSettings) -> M:
    """A run's model, on the device and at the precision that were asked for."""
    machine = asked.model_dump(include={"precision", "threads", "index"}, exclude_none=True)
    return model.of_run(run, settings, join_ranks(asked.device), **machine)


def read(model: Embedder, source: Path, asked: EmbedSettings, split: str | None) -> Corpus:
    """The images of `source`, with their captions if they have any and the model reads text."""
    options = asked.model_dump(include={"root", "classes", "columns", "encoding"})
    corpus = model.corpus([source], asked.batch_size, captions=None, split=split, **options)
    if model.reads_text:
        return corpus
    silent = [()] * len(corpus.paths)
    return Corpus(corpus.paths, silent, corpus.features, corpus.labels, corpus.skipped)


def embed(model: Embedder, data: Path, asked: EmbedSettings) -> dict[str, NDArray[Any]]:
    """Features of each image, each caption and each pair; or of each line of a file of texts."""
    if asked.texts:
        with open_text(data, asked.encoding) as file:
            texts = [line.strip() for _, line in numbered_lines(file)]
        if not any(texts):
            raise DataError(f"{data} holds no text")
        return {"texts": np.array(texts), "text_features": model.embed_texts(texts).numpy()}
    corpus = read(model, data, asked, asked.split)
    arrays = {
        "paths": np.array(corpus.paths, dtype=str),
        "skipped": np.array(corpus.skipped, dtype=str),
        "features": model.embed_images(corpus.features).numpy(),
    }
    if corpus.texts:
        arrays |= {
            "texts": np.array(corpus.texts, dtype=str),
            "languages": np.array(list(map(language_of, corpus.texts))),
            "owner": corpus.owner.numpy(),
            "text_features": model.embed_texts(corpus.texts).numpy(),
            "joint_features": _joint(model, corpus),
        }
    return arrays


def has_targets(corpus: Corpus) -> bool:
    """Whether a head has anything to predict."""
    return any(corpus.labels) or any(getattr(text, "target", None) for text in corpus.texts)


def head_scores(
    model: Embedder, train: Corpus, test: Corpus, run: Run, asked: EvaluateSettings
) -> dict[str, Any]:
    """Fit a head on `train`, keep it as the run's head.npz, and score it on `test` by language."""
    if bool(train.texts) != bool(test.texts):
        raise DataError(f"of {asked.train} and {asked.test}, only one has captions")
    if shared := len(set(train.paths) & set(test.paths)):
        say(f"{shared} test images are also in --train, which may flatter the head.")
    seen, targets, _ = _examples(model, train, asked.train)
    features, truth, languages = _examples(model, test, asked.test)
    if rank() != 0:
        return {}
    head = Head.fit(seen, list(targets), asked.task, asked.probe_c)
    with replacing(run.folder / "head.npz") as file:
        np.savez(file, version=HEAD_VERSION, **vars(head))
    parts = {"all": np.ones(len(truth), bool)}
    parts |= {language: languages == language for language in sorted(set(languages.tolist()))}
    return {name: head.score(features[rows], list(truth[rows])) for name, rows in parts.items()}


def _joint(model: Embedder, corpus: Corpus) -> Floats:
    return model.embed_pairs(corpus, corpus.owner, torch.arange(len(corpus.texts))).numpy()


def _examples(
    model: Embedder, corpus: Corpus, source: Path | None
) -> tuple[Floats, NDArray[np.str_], NDArray[np.str_]]:
    """Features, targets and languages: of pairs, or of images where there are no captions."""
    if not has_targets(corpus):
        raise DataError(
            f"{source} has nothing for a head to predict; give each image one label, or name a "
            "column that has a value for each caption with --columns target=NAME"
        )
    targets: list[Any] = [getattr(text, "target", None) for text in corpus.texts]
    if not any(targets):
        images = corpus.owner.tolist() if corpus.texts else range(len(corpus.paths))
        targets = [corpus.labels[image] for image in images]
    features = (
        _joint(model, corpus) if corpus.texts else model.embed_images(corpus.features).numpy()
    )
    known = np.array([target is not None for target in targets])
    languages = np.array(list(map(language_of, corpus.texts)) or ["all"] * len(known))
    return features[known], np.array(targets, dtype=str)[known], languages[known]
