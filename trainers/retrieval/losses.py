"""Losses of video-text pairs, soft labels and soft margins."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dali_pipes import checks
from dali_pipes.trainers.distributed import gather

CLEAN, HARD, NOISY = range(3)
SUBSETS = ("clean", "hard", "noisy")


@dataclass(frozen=True)
class Similarities:
    """b pairs against a batch of B. Leading dimensions, such as one for each model, are free."""

    own: Tensor
    """(..., b) of each pair's video with its caption."""
    to_texts: Tensor
    """(..., b, B) of each pair's video with every caption."""
    to_videos: Tensor
    """(..., b, B) of each pair's caption with every video."""
    negative: Tensor
    """(b, B) where the other pair is a wrong answer."""

    @classmethod
    def of_matrix(cls, similarity: Tensor, *ids: Tensor) -> Self:
        """From (..., B, B), videos by captions. Pairs equal in any of `ids` (B,) are no rivals."""
        similarity = similarity.to(torch.promote_types(similarity.dtype, torch.float32))
        negative = ~torch.eye(similarity.shape[-1], dtype=torch.bool, device=similarity.device)
        for each in ids:
            negative &= (each[:, None] != each).to(negative.device)
        return cls(similarity.diagonal(dim1=-2, dim2=-1), similarity, similarity.mT, negative)

    @classmethod
    def across_ranks(
        cls, videos: Tensor, texts: Tensor, video: Tensor, text: Tensor, counted: Tensor
    ) -> Self:
        """This rank's pairs against the `counted` pairs of all ranks, as (M, b, B).

        Args:
            videos, texts: (b, M, D) unit embeddings under M models.
            video, text, counted: (b,) ids, and False for rows to leave out.
        """
        with torch.autocast(videos.device.type, enabled=False):
            videos, texts = videos.float(), texts.float()
            _, (all_videos, all_texts, *ids) = gather(videos, texts, video, text, counted)
            negative = (video[:, None] != ids[0]) & (text[:, None] != ids[1]) & ids[2]
            to_texts = videos.transpose(0, 1) @ all_texts.permute(1, 2, 0)
            to_videos = to_texts.mT
            if len(all_videos) != len(videos):
                to_videos = texts.transpose(0, 1) @ all_videos.permute(1, 2, 0)
            return cls((videos * texts).sum(-1).T, to_texts, to_videos, negative)

    def triplet(self, margin: float | Tensor, hardest: bool = False) -> Tensor:
        """(..., b) hinges in both directions: their mean over negatives, or their largest."""
        gap = (margin - self.own)[..., None]
        hinges = [(gap + other).relu() * self.negative for other in (self.to_texts, self.to_videos)]
        if hardest:
            return hinges[0].amax(-1) + hinges[1].amax(-1)
        return (hinges[0] + hinges[1]).sum(-1) / self.negative.sum(-1).clamp(min=1)

    def info_nce(self, temperature: float) -> Tensor:
        """(..., b) the mean of the two directions' cross-entropies."""
        # Finite, since a row with no negative must not have a NaN gradient.
        barred = torch.where(self.negative, 0.0, -1e9).to(self.own.dtype)
        own = self.own / temperature
        first, second = (
            torch.logaddexp(barred.add(other, alpha=1 / temperature).logsumexp(-1), own)
            for other in (self.to_texts, self.to_videos)
        )
        return (first + second) / 2 - own

    def lead(self) -> Tensor:
        """(..., b) how far each pair's similarity is above the mean of its negatives'."""
        others = ((self.to_texts + self.to_videos) * self.negative).sum(-1)
        return self.own - others / (2 * self.negative.sum(-1).clamp(min=1))


def predicted_match(lead: Tensor, margin: float, whole_batch: Tensor | None = None) -> Tensor:
    """(..., b) from 0 to 1: a pair's `lead`, against the best tenth of `whole_batch` (..., B)."""
    leads = (lead if whole_batch is None else whole_batch).detach().clamp(0, margin)
    best = leads.topk(min(leads.shape[-1] // 10 + 1, leads.shape[-1])).values.mean(-1, keepdim=True)
    return (lead.detach().clamp(0, margin) / best.nan_to_num().clamp(min=1e-12)).clamp(max=1)


def subsets(clean: Tensor, threshold: float = 0.5) -> Tensor:
    """(N,) `CLEAN` where both models' posteriors (2, N) are above `threshold`, `NOISY` if none."""
    return 2 - (clean > threshold).sum(0)


def soft_labels(clean: Tensor, match: Tensor, threshold: float = 0.5) -> Tensor:
    """(2, N) each model's labels, from both models' posteriors and predicted matches (2, N)."""
    subset, other = subsets(clean, threshold), clean.flip(0)
    shared, predicted = clean.mean(0), match.mean(0)
    doubtful = torch.where(subset == HARD, shared + (1 - shared) * predicted, predicted)
    return torch.where(subset == CLEAN, other + (1 - other) * match, doubtful).detach()


def soft_margins(labels: Tensor, margin: float = 0.2) -> Tensor:
    """Margins that rise from 0 at a label of 0, slowly at first, to `margin` at 1."""
    return margin * (10 ** labels.detach() - 1) / 9


def soft_margin_loss(
    similarity: Tensor,
    labels: Tensor,
    margin: float = 0.2,
    *,
    video: Tensor | None = None,
    text: Tensor | None = None,
) -> Tensor:
    """The mean triplet loss on the hardest negatives, with a margin that follows each label.

    Args:
        similarity: (B, B), videos by captions, with the pairs on the diagonal.
        labels: (B,) from 0 to 1, how well each pair matches. They get no gradient.
        video, text: (B,) ids. Pairs that share either are not each other's negatives.
    """
    count = len(similarity)
    if similarity.shape != (count, count) or not count:
        checks.refuse("similarity's shape", tuple(similarity.shape), "(B, B), with B at least 1")
    for name, values in {"labels": labels, "video": video, "text": text}.items():
        if values is not None and values.shape != (count,):
            checks.refuse(f"the shape of {name}", tuple(values.shape), f"({count},)")
    if (wrong := ~((labels >= 0) & (labels <= 1))).any():
        checks.refuse("labels", labels[wrong][0].item(), "from 0 to 1")
    pairs = Similarities.of_matrix(similarity, *(ids for ids in (video, text) if ids is not None))
    margins = soft_margins(labels.to(pairs.own), checks.number("margin", margin))
    return pairs.triplet(margins, hardest=True).mean()
