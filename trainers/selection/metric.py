"""A similarity of samples with several modalities, learnt from labelled pairs."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipes.errors import DataError
from dali_pipes.trainers.distributed import mean_over_ranks
from dali_pipes.trainers.method import Encode, Loader, Method
from dali_pipes.trainers.rows import RowLoader
from dali_pipes.trainers.selection.rules import overall_and_disagreement
from dali_pipes.trainers.selection.settings import SelectionSettings

ROWS_AT_ONCE = 8192
MAX_ALIGNED = 10_000
"""Samples that the starting metric is worked out from."""
FIRST_MATCHES = 0.05
"""The share of pairs that the starting metric takes for matches."""
SHARPNESS = 4.0


class Metric(nn.Module):
    """Puts each of p modalities into one space. Partials are tanh(4 × (cosine − offset)).

    Args:
        modalities: D of each, by name, in the order in which their features are given.
        width: of the shared space.
    """

    centres: Tensor
    basis: Tensor

    def __init__(self, modalities: Mapping[str, int], width: int) -> None:
        super().__init__()
        self.modalities, self.widths = dict(modalities), list(modalities.values())
        self.register_buffer("centres", torch.zeros(sum(self.widths)))
        self.register_buffer("basis", torch.zeros(sum(self.widths), width))
        # Labels are few, so they only correct the basis.
        self.change = nn.Parameter(torch.zeros(len(modalities), width, width))
        self.offset = nn.Parameter(torch.zeros(()))

    def get_extra_state(self) -> dict[str, int]:
        return self.modalities

    def set_extra_state(self, state: dict[str, int]) -> None:
        if state != self.modalities:
            raise DataError(f"the metric's modalities are {state}; the pool's, {self.modalities}")

    @torch.no_grad()
    def start_from(self, features: Sequence[Tensor]) -> None:
        """Needs no labels: each modality's main directions, turned to agree with the first's."""
        generator = torch.Generator().manual_seed(0)
        rows = torch.randperm(len(features[0]), generator=generator)[:MAX_ALIGNED]
        sample, width = [each[rows] for each in features], self.basis.shape[1]
        bases, first = [], None
        for values in sample:
            centred = F.normalize(values - values.mean(0), dim=1)
            basis = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :width]
            basis = F.pad(basis, (0, width - basis.shape[1]))
            first = centred @ basis if first is None else first
            # A rotation (Procrustes), which leaves the modality's own cosines as they were.
            left, _, right = torch.linalg.svd((centred @ basis).T @ first)
            bases.append(basis @ left @ right)
        self.centres.copy_(torch.cat([values.mean(0) for values in sample]))
        self.basis.copy_(torch.cat(bases))
        embedded = self.embed(sample)
        one, other = torch.randint(len(rows), (2, ROWS_AT_ONCE), generator=generator)
        cosines = (embedded[one] @ embedded[other].mT).mean((1, 2))[one != other]
        self.offset.copy_(cosines.quantile(1 - FIRST_MATCHES))

    def reduce(self, features: Sequence[Tensor]) -> Tensor:
        """(N, D) of each modality to (N, p, width): the part of the work that is not learnt."""
        parts = zip(self.centres.split(self.widths), self.basis.split(self.widths), strict=True)
        reduced = [
            torch.cat([(rows.to(basis) - centre) @ basis for rows in values.split(ROWS_AT_ONCE)])
            for values, (centre, basis) in zip(features, parts, strict=True)
        ]
        return torch.stack(reduced, dim=1)

    def forward(self, reduced: Tensor) -> Tensor:
        """(N, p, width) to unit vectors."""
        return F.normalize(reduced + torch.einsum("npw,pwv->npv", reduced, self.change), dim=-1)

    @torch.no_grad()
    def embed(self, features: Sequence[Tensor]) -> Tensor:
        """(N, D) of each modality to (N, p, width) unit vectors."""
        return self(self.reduce(features))

    def partials(self, first: Tensor, second: Tensor) -> Tensor:
        """(n, p, p) within (−1, 1), from the embeddings (n, p, width) of n pairs."""
        return torch.tanh(SHARPNESS * (first.float() @ second.float().mT - self.offset))

    @torch.no_grad()
    def score(self, features: Sequence[Tensor], pairs: Tensor) -> tuple[Tensor, Tensor]:
        """The overall similarity (n,) and the disagreement (n,) of `pairs` (n, 2), in chunks."""
        embedded, scores = self.embed(features), torch.empty(2, len(pairs))
        for start in range(0, len(pairs), ROWS_AT_ONCE):
            one, other = pairs[start : start + ROWS_AT_ONCE].to(embedded.device).T
            partials = self.partials(embedded.index_select(0, one), embedded.index_select(0, other))
            scores[:, start : start + len(one)] = torch.stack(overall_and_disagreement(partials))
        return scores[0], scores[1]


class MetricLearning(Method):
    """Trains a `Metric` with the logistic loss of the overall similarity.

    Args:
        start: the metric to train, after `start_from`.
        features: (N, D) of each modality.
        pairs: (n, 2) rows of `features`.
        matches: (n,) True or False.
    """

    model: Metric

    def __init__(
        self,
        settings: SelectionSettings,
        device: torch.device,
        start: Metric,
        features: Sequence[Tensor],
        pairs: Tensor,
        matches: Tensor,
    ) -> None:
        super().__init__()
        self.model, self.penalty = start, settings.penalty / len(pairs)
        self.rate_factors = {"model.offset": 3.0}
        first, second = (start.reduce([each[rows] for each in features]) for rows in pairs.T)
        columns = {"first": first, "second": second, "pair": pairs, "sign": 2 * matches.long() - 1}
        self._loader = RowLoader(
            columns, batch_size=settings.batch_size, seed=settings.seed, device=device
        )

    def loader(self, epoch: int) -> Loader:
        return self._loader

    def loss(self, batch: dict[str, Tensor], encode: Encode) -> Tensor:
        overall = self.model.partials(encode(batch["first"]), encode(batch["second"])).mean((1, 2))
        fit = mean_over_ranks(F.softplus(-batch["sign"] * overall), ~batch["filler"])
        return fit + self.penalty * self.model.change.square().sum()
