"""Retrieval by dot product, in chunks: the best k, and recall in both directions."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dali_pipes import checks

CHUNK_SCORES = 1 << 24
"""Scores held at once, or one query's if the gallery is larger."""


def top_matches(queries: Tensor, gallery: Tensor, k: int = 10) -> tuple[Tensor, Tensor]:
    """The best `k` of `gallery` (N, D) for each of `queries` (Q, D), best first.

    Returns:
        Dot products and positions in `gallery`, each (Q, min(k, N)).
    """
    k = min(checks.whole("k", k), len(gallery))
    parts = [scores.topk(k) for _, scores in _scores(queries, gallery)]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


def match_ranks(queries: Tensor, gallery: Tensor, query: Tensor, match: Tensor) -> Tensor:
    """Where each query's best right answer comes, from 1: (Q,), with 0 if it has none.

    `gallery[match[i]]` is a right answer to `queries[query[i]]`. A tie with a wrong answer counts
    against the query, so a model that gives everything one embedding comes last.
    """
    query, order = query.to(queries.device).sort()
    match = match.to(queries.device)[order]
    ranks = []
    for start, scores in _scores(queries, gallery):
        first, last = torch.searchsorted(query, query.new_tensor([start, start + len(scores)]))
        rows, columns = query[first:last] - start, match[first:last]
        best = scores.new_full((len(scores),), -torch.inf)
        best.scatter_reduce_(0, rows, scores[rows, columns], "amax")
        scores[rows, columns] = -torch.inf
        ranks.append(torch.where(best > -torch.inf, (scores >= best[:, None]).sum(1) + 1, 0))
    return torch.cat(ranks)


def retrieval_scores(
    items: Tensor,
    texts: Tensor,
    owner: Tensor,
    *,
    text_ids: Tensor | None = None,
    ks: Sequence[int] = (1, 5, 10),
    item: str = "video",
) -> dict[str, float]:
    """Recall in percent and the median rank, in both directions. Normalise first for cosines.

    An item is found by each of its captions, and finds its captions if any of them is in the top
    k. Items without a caption only serve as wrong answers.

    Args:
        items: (N, D) embeddings of videos or images.
        texts: (M, D) embeddings of captions.
        owner: (M,) the position in `items` that each caption describes.
        text_ids: (M,) equal for captions that are the same text. They then count as one, and
            describe all their items.
        item: what the keys call an item.

    Returns:
        "text_to_video_r1", ..., "text_to_video_median_rank", the same for "video_to_text", and
        "rsum", the sum of the recalls.
    """
    if owner.shape != texts.shape[:1] or not len(owner):
        checks.refuse("owner", tuple(owner.shape), f"one position for each of {len(texts)} texts")
    if owner.min() < 0 or owner.max() >= len(items):
        raise ValueError(f"owner must be from 0 to {len(items) - 1}; got {owner.aminmax()}")
    text = torch.arange(len(texts))
    if text_ids is not None:
        distinct, inverse = text_ids.cpu().unique(return_inverse=True)
        first = torch.empty(len(distinct), dtype=torch.int64)
        first.scatter_reduce_(0, inverse, text, "amin", include_self=False)
        texts, text = texts[first], inverse
    directions = {
        f"text_to_{item}": match_ranks(texts, items, text, owner)[text],
        f"{item}_to_text": match_ranks(items, texts, owner, text),
    }
    scores: dict[str, float] = {}
    total = 0.0
    for name, found in directions.items():
        ranks = found[found > 0].double().cpu().sort().values
        recalls = {f"{name}_r{k}": 100 * (ranks <= k).double().mean().item() for k in ks}
        middle = ranks[(len(ranks) - 1) // 2 : len(ranks) // 2 + 1].mean().item()
        scores |= recalls | {f"{name}_median_rank": middle}
        total += sum(recalls.values())
    return scores | {"rsum": total}


def _scores(queries: Tensor, gallery: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The first query of each chunk, and the chunk's scores in float32 or better."""
    if (queries.ndim, gallery.ndim) != (2, 2) or queries.shape[1] != gallery.shape[1]:
        shapes = tuple(queries.shape), tuple(gallery.shape)
        checks.refuse("the queries' and the gallery's shapes", shapes, "(Q, D) and (N, D)")
    if not len(gallery):
        raise ValueError("the gallery is empty")
    if not (queries.isfinite().all() and gallery.isfinite().all()):
        raise ValueError("embeddings must be finite; got NaN or infinity")
    dtype = torch.promote_types(queries.dtype, torch.float32)
    gallery, rows = gallery.detach().to(dtype), max(CHUNK_SCORES // len(gallery), 1)
    for number, chunk in enumerate(queries.detach().split(rows)):
        with torch.autocast(queries.device.type, enabled=False):
            scores = chunk.to(dtype) @ gallery.T
        yield number * rows, scores
