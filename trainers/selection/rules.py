"""The three ways to choose pairs, from their partial similarities."""

import math
from typing import Literal, get_args

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dali_pipes import checks

Rule = Literal["boundary", "disagreement", "random"]


def overall_and_disagreement(partials: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (n,) and the population variance (n,) of partial similarities (n, p, p)."""
    overall = partials.mean((1, 2))
    return overall, (partials - overall[:, None, None]).square().mean((1, 2))


def select_pairs(
    partials: Tensor | ArrayLike,
    rule: Rule = "boundary",
    budget: int | None = None,
    min_disagreement: float = 0.0,
    max_similarity: float = 0.0,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The positions of the pairs to label, best first.

    Args:
        partials: (n, p, p), modality a of each pair's first sample against modality b of its
            second, with the decision boundary at 0.
        rule: "boundary" takes the overall similarities nearest 0. "disagreement" takes the largest
            disagreements above `min_disagreement`, among similarities below `max_similarity`.
        budget: the most to return.
        generator: for "random"; by default, torch's global one.
    """
    values = torch.as_tensor(partials).detach()
    if values.ndim != 3 or not values.shape[1] == values.shape[2] >= 2:
        checks.refuse("the shape of partials", tuple(values.shape), "(n, p, p) with p ≥ 2")
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    scores = overall_and_disagreement(values)
    return choose(*scores, rule, budget, min_disagreement, max_similarity, generator)


def choose(
    overall: Tensor,
    disagreement: Tensor,
    rule: Rule,
    budget: int | None,
    min_disagreement: float = 0.0,
    max_similarity: float = 0.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """As `select_pairs`, from the two figures (n,) of each pair. Ties keep their order."""
    checks.one_of("rule", rule, get_args(Rule))
    budget = None if budget is None else checks.whole("budget", budget, least=0)
    checks.number("min_disagreement", min_disagreement, -math.inf)
    checks.number("max_similarity", max_similarity, -math.inf)
    if not (finite := overall.isfinite()).all():
        raise ValueError(f"the similarities of pair {int(finite.byte().argmin())} are not finite")
    if rule == "random":
        return torch.randperm(len(overall), generator=generator)[:budget].to(overall.device)
    if rule == "boundary":
        return overall.abs().argsort(stable=True)[:budget]
    admitted = ((disagreement > min_disagreement) & (overall < max_similarity)).nonzero()[:, 0]
    return admitted[disagreement[admitted].argsort(descending=True, stable=True)[:budget]]
