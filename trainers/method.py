"""What a trainer gives the loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor, nn

Encode = Callable[..., Any]


class Loader(Protocol):
    """Batches for this rank. Every rank has the same number, and the same state."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def set_epoch(self, epoch: int, /) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Method(nn.Module):
    """A training method: a model, its batches and a loss. `fit` does the rest.

    `fit` builds it as `YourMethod(settings, device)`, on every rank, with torch seeded. All its
    parameters are trained, those of the loss included, and its `state_dict` is the checkpoint. So
    keep what must resume in buffers, or in `get_extra_state`, the same on every rank. Draw random
    numbers from torch's global generator, which is seeded anew for each step and hook. Hooks
    get the same numbers on every rank, and rank 0's buffers are shared after `start_epoch`.
    """

    model: nn.Module
    """What `encode` calls. It may hold several networks, and return tuples or dicts of tensors."""
    best_metric: str | None = None
    """The key of `validate` whose highest value picks the run's weights. None: the last epoch's.
    An epoch whose figures lack the key cannot be picked."""
    patience: int | None = None
    """Stop after this many epochs without a better `best_metric`."""
    rate_factors: Mapping[str, float] = {}
    """Learning-rate factors by the start of a parameter's name."""

    def loader(self, epoch: int) -> Loader:
        """The loader of this epoch, asked for after `start_epoch` or on resuming."""
        raise NotImplementedError

    def loss(self, batch: Any, encode: Encode) -> Tensor | Mapping[str, Tensor | float]:
        """The loss of one batch, or figures to log with the loss under "loss".

        Call `encode` in place of `self.model`, as often as needed. It adds mixed precision and
        gradient caching, so its tensor arguments must all have one row per sample.
        """
        raise NotImplementedError

    def start_epoch(self, epoch: int) -> Mapping[str, float]:
        """Runs before an epoch, in eval mode, and not again on resuming it. Returns figures."""
        return {}

    def validate(self, epoch: int) -> Mapping[str, float]:
        """Runs after an epoch, in eval mode without gradients. Rank 0's figures are logged."""
        return {}

    def exports(self) -> Mapping[str, nn.Module]:
        """Modules to save as plain state dicts when the run ends, by file name without `.pt`."""
        return {}

    def close(self) -> None:
        """Release the loaders."""
