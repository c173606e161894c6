"""Retrieval with a fusion encoder: a head says whether a caption describes its image.

Joint features have no dot product that means a match, so every pair passes through the encoder.
"""

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.pipeline import Pipeline, make_pipeline
from torch import Tensor

from dali_pipes.errors import DataError
from dali_pipes.trainers.image_text.corpus import Corpus
from dali_pipes.trainers.image_text.embedder import Embedder

MOST_PAIRS = 20_000
COMPONENTS, SHRINKAGE = 256, 0.6


def fit_matcher(model: Embedder, corpus: Corpus, texts: Tensor | None = None) -> Pipeline:
    """A classifier of joint features, from some `texts` (P,) with their own and with other images.

    Both classes hold the same images and the same captions, so neither alone says anything. What
    differs is how the two vary together, which is why the classifier is quadratic.
    """
    texts = torch.arange(len(corpus.texts)) if texts is None else texts
    texts = _shuffled(texts)[:MOST_PAIRS]
    own = corpus.owner[texts]
    wrong = own != own.roll(1)
    if (count := int(wrong.sum())) < 8:
        raise DataError(
            "retrieval needs at least 8 captions of different images to fit its head on"
        )
    images, captions = torch.cat([own, own.roll(1)[wrong]]), torch.cat([texts, texts[wrong]])
    features = model.embed_pairs(corpus, images, captions).double().numpy()
    components = PCA(
        min(COMPONENTS, count // 4, features.shape[1] - 1), whiten=True, random_state=0
    )
    matcher = make_pipeline(components, QuadraticDiscriminantAnalysis(reg_param=SHRINKAGE))
    return matcher.fit(features, np.arange(len(features)) < len(texts))


def retrieval_by_language(
    model: Embedder, matcher: Pipeline, corpus: Corpus, gallery: int = 10
) -> dict[str, dict[str, float]]:
    """Recall in percent among `gallery` candidates, with each image's first caption in a language.

    A tie counts against the query, and a candidate with the query's own text does not count.
    """
    scores = {}
    for language, rows in corpus.languages.items():
        owners = corpus.owner[rows]
        texts = _shuffled(rows[owners.diff(prepend=owners.new_tensor([-1])) > 0])
        count, size = len(texts), min(gallery, len(texts))
        # In a ring, caption i meets images i, i + 1, …, and so image i meets captions i, i − 1, ….
        steps = torch.arange(size)
        ahead, behind = ((torch.arange(count)[:, None] + way * steps) % count for way in (1, -1))
        images = corpus.owner[texts][ahead].flatten()
        features = model.embed_pairs(corpus, images, texts.repeat_interleave(size))
        match = torch.from_numpy(matcher.decision_function(features.double().numpy()))
        match, ids = match.view(count, size), corpus.text_ids[texts]
        own: dict[str, float] = {"captions": count, "gallery": size}
        ways = {"text_to_image": (match, ahead), "image_to_text": (match[behind, steps], behind)}
        for name, (values, rivals) in ways.items():
            above = ((values >= values[:, :1]) & (ids[rivals] != ids[:, None])).sum(1)
            own |= {f"{name}_r{k}": 100 * float((above < k).double().mean()) for k in (1, 5)}
        scores[language] = own
    return scores


def _shuffled(rows: Tensor) -> Tensor:
    """Always the same order. Neighbours in a list are often alike, or of one image."""
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
