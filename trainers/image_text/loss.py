"""InfoNCE in which the centre of an anchor's negatives is one more negative."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipes import checks
from dali_pipes.trainers.distributed import gather, mean_over_ranks

LOWEST_TEMPERATURE = 0.01


def cn_info_nce(
    x: Tensor,
    y: Tensor,
    temperature: float | Tensor = 0.07,
    weight: float | Tensor | None = 1.0,
    *,
    ids: Tensor | None = None,
    valid: Tensor | None = None,
    across_ranks: bool = True,
) -> Tensor:
    """The mean over anchors and both directions, in float32 or wider.

    Args:
        x, y: (B, D), normalised here. `x[i]` and `y[i]` are a pair.
        temperature: divides the cosine similarities.
        weight: multiplies the centre. None leaves the centre out, which is plain InfoNCE.
        ids: (B,) or (B, K), such as an image's and a caption's. Rows that are equal in any column
            are not each other's negatives, nor part of each other's centre.
        valid: (B,). A row marked False takes no part. For a loader's batch: `~batch.filler`.
        across_ranks: in a process group, score this rank's rows against every rank's. All ranks
            must then call this together; DDP's average is the whole batch's gradient.
    """
    _check(x, y, temperature, ids, valid)
    count, device = len(x), x.device
    valid = x.new_ones(count, dtype=torch.bool) if valid is None else valid.to(device, torch.bool)
    with torch.autocast(device.type, enabled=False):
        pairs = torch.stack([x, y], 1)
        pairs = pairs.to(torch.promote_types(pairs.dtype, torch.float32))
        pairs = F.normalize(torch.where(valid[:, None, None], pairs, 0), dim=-1)
        shared = [pairs, valid] if ids is None else [pairs, valid, ids.to(device)]
        local, shared = gather(*shared) if across_ranks else (slice(0, count), shared)
        everyone, rows = shared[0], torch.arange(len(shared[0]), device=device)
        negative = (rows[local, None] != rows) & shared[1]
        for column in () if ids is None else torch.atleast_2d(shared[2].movedim(0, -1)):
            negative &= column[local, None] != column

        anchors = pairs.transpose(0, 1) / temperature
        positive = (anchors[0] * pairs[:, 1]).sum(-1).expand(2, -1)
        others = anchors @ everyone.flip(1).permute(1, 2, 0)
        terms = [positive[..., None], others.masked_fill(~negative, -math.inf)]
        if weight is not None:
            # The logit of the negatives' mean is the mean of their logits.
            number = negative.sum(1, keepdim=True)
            centre = (others * negative).sum(-1, keepdim=True) / number.clamp(min=1)
            terms.append((weight * centre).masked_fill(number == 0, -math.inf))
        losses = (torch.cat(terms, -1).logsumexp(-1) - positive).mean(0)
        if across_ranks:
            return mean_over_ranks(losses, valid)
        return losses[valid].sum() / valid.sum().clamp(min=1)


class CNInfoNCE(nn.Module):
    """`cn_info_nce` with a learnable weight and temperature. Give its parameters to the optimiser.

    Args:
        temperature, weight: where they start. A weight of None is plain InfoNCE.
        learn_temperature: it then stays at or above `LOWEST_TEMPERATURE`, or its start if lower.
    """

    def __init__(
        self, temperature: float = 0.07, weight: float | None = 1.0, learn_temperature: bool = True
    ) -> None:
        super().__init__()
        start = math.log(checks.positive("temperature", temperature))
        self._floor = min(start, math.log(LOWEST_TEMPERATURE))
        self.log_temperature = nn.Parameter(torch.tensor(start), learn_temperature)
        self.weight = None
        if weight is not None:
            self.weight = nn.Parameter(torch.tensor(checks.number("weight", weight, -math.inf)))

    @property
    def temperature(self) -> Tensor:
        """A scalar."""
        # Reflected, since a clamp has no gradient with which to leave the floor again.
        above = self.log_temperature - self._floor
        return (self._floor + torch.where(above < 0, -above, above)).exp()

    def forward(
        self, x: Tensor, y: Tensor, ids: Tensor | None = None, valid: Tensor | None = None
    ) -> Tensor:
        return cn_info_nce(x, y, self.temperature, self.weight, ids=ids, valid=valid)


def _check(
    x: Tensor, y: Tensor, temperature: float | Tensor, ids: Tensor | None, valid: Tensor | None
) -> None:
    if x.ndim != 2 or x.shape != y.shape:
        checks.refuse("the shapes of x and y", (tuple(x.shape), tuple(y.shape)), "(B, D) twice")
    if ids is not None and (ids.ndim > 2 or ids.shape[:1] != x.shape[:1]):
        checks.refuse("the shape of ids", tuple(ids.shape), f"({len(x)},) or ({len(x)}, K)")
    if valid is not None and valid.shape != x.shape[:1]:
        checks.refuse("the shape of valid", tuple(valid.shape), f"({len(x)},)")
    if not isinstance(temperature, Tensor):
        checks.positive("temperature", temperature)
