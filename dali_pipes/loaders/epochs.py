"""Where a loader is in its epochs, and that position as a state to save."""

import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from dali_pipes import checks
from dali_pipes.errors import DataError
from dali_pipes.loaders.board import Facts, differences
from dali_pipes.loaders.sampling import Sampling
from dali_pipes.plan.order import Order, Picks

STATE_VERSION = 1

_PAST_THE_END = 1 << 62


class Position(NamedTuple):
    """Between two steps. It holds for any batch size and world size."""

    epoch: int
    draw: int = 0
    """The first draw that is still to come; see `Order`."""
    grouped_by: int = 0
    """The size of step that `group_by` arranged this epoch for; 0 if it is not fixed yet."""


class Step(NamedTuple):
    """One batch on every rank."""

    epoch: int
    start: int
    """Its first place in the epoch's order."""
    grouped_by: int


class Epochs:
    """Each pass keeps a position of its own, and reports it here with `reach`."""

    def __init__(self, sampling: Sampling, batch_size: int, drop_last: bool) -> None:
        self._sampling, self._batch_size, self._drop_last = sampling, batch_size, drop_last
        self._orders: dict[tuple[int, int], Order] = {}
        self.rank, self.world_size = 0, 1
        self.start = Position(0)
        """Where the next pass begins."""
        self.moves = 0
        """How often the user has moved `start`. Passes from before that no longer count."""
        self.ending = False
        """Whether an epoch's last batch is handed over, but the caller's loop has not ended."""
        self._reached = self.start
        self._loaded_ending = False

    def __getstate__(self) -> dict[str, Any]:
        # A user's sampler may not give the same order twice.
        return self.__dict__ | ({"_orders": {}} if self._sampling.sampler is None else {})

    def place(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = (0, 1) if self._sampling.self_sharding else (rank, world_size)

    # Steps

    @property
    def _stride(self) -> int:
        return self._batch_size * self.world_size

    def _starts(self, first: int) -> range:
        end = len(self._sampling) - (self._stride - 1) * self._drop_last
        return range(first, end, self._stride)

    def __len__(self) -> int:
        return len(self._starts(0))

    def order(self, epoch: int, grouped_by: int) -> Order:
        key = epoch, grouped_by
        order = self._orders.pop(key, None)
        if order is None or len(order) != len(self._sampling):  # a sampler may grow or shrink
            order = self._sampling.order(*key)
        self._orders = dict([*self._orders.items(), (key, order)][-2:])
        return order

    def picks(self, step: Step) -> Picks:
        order = self.order(step.epoch, step.grouped_by)
        return order.picks(step.start, self._batch_size, self.rank, self.world_size)

    def rest(self, at: Position) -> Iterator[Step]:
        """The steps that are left of an epoch."""
        grouped_by = at.grouped_by or self._stride * self._sampling.grouped
        first = self.order(at.epoch, grouped_by).place_of(at.draw) if at.draw else 0
        return (Step(at.epoch, start, grouped_by) for start in self._starts(first))

    def upcoming(self, at: Position) -> Iterator[Step]:
        """The rest of an epoch, and then the next if its order is known already."""
        yield from self.rest(at)
        if self._sampling.sampler is None:
            yield from self.rest(Position(at.epoch + 1))

    def after(self, step: Step) -> Position:
        following = self._starts(step.start + self._stride)
        if not following:
            return Position(step.epoch + 1)
        draw = self.order(step.epoch, step.grouped_by).draw_at(following[0])
        return Position(step.epoch, draw, step.grouped_by)

    # The position

    def rewind(self) -> None:
        """A new pass is about to begin."""
        self._reached, self.ending = self.start, False

    def reach(self, at: Position) -> None:
        """Count the batches before `at` as handed over."""
        self._reached, self.ending, self._loaded_ending = at, not at.draw, False
        if at.epoch != self.start.epoch:
            self.start = Position(at.epoch)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.start.epoch:
            # A checkpoint made at an epoch's last batch names that epoch, of which nothing is left.
            ended = self._loaded_ending and epoch == self.start.epoch - 1
            self._move(Position(epoch, _PAST_THE_END * ended))

    def _move(self, to: Position) -> None:
        self.start, self.moves, self._loaded_ending = to, self.moves + 1, False
        self.rewind()

    def state(self, facts: Facts, usable: str) -> dict[str, Any]:
        epoch, draw, grouped_by = self._reached
        ended = draw == _PAST_THE_END
        return {
            "version": STATE_VERSION,
            "epoch": epoch + ended,
            "position": 0 if ended else draw,
            "ending": ended or self.ending or self._loaded_ending,
            "grouped_by": grouped_by,
            "usable": usable,
            "settings": deepcopy(facts),
        }

    def load(self, state: Mapping[str, Any], facts: Facts, usable: str) -> None:
        known = isinstance(state, Mapping) and "version" in state
        if known and state["version"] != STATE_VERSION:
            found = state["version"]
            raise DataError(f"the state has version {found!r}; this release reads {STATE_VERSION}")
        expected = self.state({}, "").keys()
        if not known or not state.keys() >= expected or not isinstance(state["settings"], Mapping):
            raise DataError(
                f"this is not the state of a dali-pipes loader, which has {', '.join(expected)}"
            )
        if found := differences(facts, dict(state["settings"]), "here", "in the state"):
            raise DataError(f"the state is from another loader: {found}")
        at = Position(
            *(
                checks.whole(f"the state's {name}", state[name], 0, _PAST_THE_END - 1)
                for name in ("epoch", "position", "grouped_by")
            )
        )
        if at.draw and at.grouped_by and state["usable"] != usable:
            warnings.warn(
                "other files are skipped than when the state was saved, which changes the groups "
                f"of group_by; epoch {at.epoch} starts again, so that no video is missed",
                stacklevel=3,
            )
            at = Position(at.epoch)
        self._move(at)
        self._loaded_ending = bool(state["ending"])
