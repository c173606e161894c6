"""A loader over arrays in memory, such as the cached features of a frozen encoder."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_pipes.errors import DataError
from dali_pipes.trainers.distributed import rank, world_size

VERSION = 1


class RowLoader:
    """Batches of rows, sharded between ranks and resumable like the video loaders.

    A batch is a dict of each column's rows, with "row" (B,), their positions, and "filler" (B,),
    True for the padding that gives every rank a last batch of one size. Each row comes once an
    epoch.

    Args:
        columns: tensors (N, ...) by name.
        batch_size: rows on each rank.
        device: where batches go. None leaves them with their columns.
    """

    def __init__(
        self,
        columns: Mapping[str, Tensor],
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        device: torch.device | None = None,
    ) -> None:
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise DataError(f"columns must have the same number of rows, at least 1, got {counts}")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        self.columns, self.batch_size, self.device = dict(columns), batch_size, device
        self.count, self.shuffle, self.seed = max(counts.values()), shuffle, seed
        self._epoch = self._start = self._done = 0
        checksum = 0
        for column in columns.values():
            # Features recomputed on another device differ in their last bits; ids do not.
            if not column.is_floating_point():
                checksum = zlib.crc32(column.cpu().numpy().tobytes(), checksum)
        self._identity = {
            "version": VERSION,
            "shapes": {name: list(column.shape) for name, column in columns.items()},
            "checksum of integer columns": checksum,
            "shuffle": shuffle,
            "seed": seed,
        }

    def __len__(self) -> int:
        return math.ceil(self.count / (self.batch_size * world_size()))

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        order = torch.arange(self.count)
        if self.shuffle:
            generator = np.random.default_rng([self.seed, self._epoch])
            order = torch.from_numpy(generator.permutation(self.count))
        first, self._start = self._start, 0
        step = self.batch_size * world_size()
        for start in range(first, self.count, step):
            size = math.ceil(min(step, self.count - start) / world_size())
            places = start + rank() * size + torch.arange(size)
            rows = order[places % self.count]
            batch = {name: column[rows] for name, column in self.columns.items()}
            batch |= {"row": rows, "filler": places >= self.count}
            self._done = start + step
            if self._done >= self.count:
                self.set_epoch(self._epoch + 1)
            yield {name: values.to(self.device) for name, values in batch.items()}

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. A restored position within the same epoch is kept."""
        if epoch != self._epoch:
            self._epoch, self._start, self._done = epoch, 0, 0

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the rows handed over in it, by all ranks."""
        return self._identity | {"epoch": self._epoch, "done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass continue from `state`, with any world size or batch size."""
        for key, ours in self._identity.items():
            if state.get(key) != ours:
                raise DataError(f"the saved state has {key} {state.get(key)}, the loader {ours}")
        self._epoch, self._start, self._done = state["epoch"], state["done"], state["done"]
