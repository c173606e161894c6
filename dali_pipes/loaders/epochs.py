"""Where a loader is in its epochs, and that position as a state to save."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dali_pipes import checks
from dali_pipes.errors import DataError
from dali_pipes.loaders.ranks import differences
from dali_pipes.loaders.sampling import Sampling
from dali_pipes.plan.order import Order, Picks

STATE_VERSION = 1


class Step(NamedTuple):
    """One batch on every rank."""

    epoch: int
    start: int
    """Its first place in the epoch's order."""
    grouped_by: int
    """The size of step that the order was arranged for."""


class Epochs:
    """Positions are draws (see `Order`), so they hold for any batch size and world size."""

    def __init__(self, sampling: Sampling, batch_size: int, drop_last: bool) -> None:
        self._sampling, self._batch_size, self._drop_last = sampling, batch_size, drop_last
        self._orders: dict[tuple[int, int], Order] = {}
        self.rank, self.world_size = 0, 1
        self.epoch = 0
        self._resume_at = self._position = 0
        self._resume_grouped_by: int | None = None

    def place(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = (0, 1) if self._sampling.self_sharding else (rank, world_size)

    @property
    def _stride(self) -> int:
        return self._batch_size * self.world_size

    @property
    def _grouped_by(self) -> int:
        return (self._resume_grouped_by or self._stride) if self._sampling.grouped else 0

    def _starts(self, first: int) -> range:
        end = len(self._sampling) - (self._stride - 1) * self._drop_last
        return range(first, end, self._stride)

    def __len__(self) -> int:
        return len(self._starts(0))

    def _order(self, epoch: int, grouped_by: int) -> Order:
        if (epoch, grouped_by) not in self._orders:
            self._orders = {key: each for key, each in self._orders.items() if key[0] == self.epoch}
            self._orders[epoch, grouped_by] = self._sampling.order(epoch, grouped_by)
        return self._orders[epoch, grouped_by]

    def picks(self, step: Step) -> Picks:
        order = self._order(step.epoch, step.grouped_by)
        return order.picks(step.start, self._batch_size, self.rank, self.world_size)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self._resume_at, self._resume_grouped_by = epoch, 0, None
            self.rewind()

    def rewind(self) -> None:
        """Go back to where this epoch began or was resumed."""
        self._position = self._resume_at

    def upcoming(self) -> Iterator[Step]:
        """The rest of this epoch, and then the next if its order is known already."""
        first = self._order(self.epoch, self._grouped_by).place_of(self._position)
        yield from (Step(self.epoch, start, self._grouped_by) for start in self._starts(first))
        if self._sampling.sampler is None:
            grouped_by = self._stride * self._sampling.grouped
            yield from (Step(self.epoch + 1, start, grouped_by) for start in self._starts(0))

    def passed(self, step: Step) -> None:
        """Count a batch as handed over."""
        following = self._starts(step.start + self._stride)
        if following:
            self._position = int(self._order(step.epoch, step.grouped_by).draws[following[0]])
        else:
            self.set_epoch(step.epoch + 1)

    def state(self, facts: dict[str, Any], usable: str) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "position": self._position,
            "grouped_by": self._grouped_by,
            "usable": usable,
            "settings": facts,
        }

    def load(self, state: Mapping[str, Any], facts: dict[str, Any], usable: str) -> None:
        if not isinstance(state, Mapping) or not state.keys() >= self.state({}, "").keys():
            raise DataError("this is not the state of a dali-pipes loader")
        if state["version"] != STATE_VERSION:
            found = state["version"]
            raise DataError(f"the state has version {found!r}; this release reads {STATE_VERSION}")
        if found := differences(facts, dict(state["settings"]), "here", "in the state"):
            raise DataError(f"the state is from another loader: {found}")
        epoch, position, grouped_by = (
            checks.whole(f"the state's {name}", state[name], 0)
            for name in ("epoch", "position", "grouped_by")
        )
        if position and grouped_by and state["usable"] != usable:
            warnings.warn(
                "other files are skipped than when the state was saved, which changes the groups "
                f"of group_by; epoch {epoch} starts again, so that no video is missed",
                stacklevel=3,
            )
            position = 0
        self.epoch, self._resume_at = epoch, position
        self._resume_grouped_by = grouped_by if position else None
        self.rewind()
