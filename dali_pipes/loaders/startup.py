"""What the ranks of a job do together before training: compare loaders, and share the indexing."""

import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dali_pipes.errors import DataError
from dali_pipes.index.videos import Videos
from dali_pipes.loaders.board import ALONE, Board, Facts, Post, RankError, fingerprint
from dali_pipes.loaders.ranks import Ranks
from dali_pipes.loaders.sampling import digest

GRACE_SECONDS = 5.0
"""How long a new loader, and then its first batch, wait for ranks that have not begun theirs."""
PATIENCE_SECONDS = 300.0
"""How long the second batch waits for them before it raises."""

_MOST_NAMES = 100_000  # of longer lists, checksums alone are compared


class Startup:
    """One loader's dealings with the other ranks. Without a board it only builds the index."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._unconfirmed: list[Post] = []
        self._settings = Post("", "", "")

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_unconfirmed": []}

    @contextmanager
    def working(self) -> Iterator[None]:
        """The other ranks wait for this one meanwhile, and raise if it fails."""
        board = self.ranks.board
        if not board:
            yield
            return
        try:
            with board.busy():
                yield
        except RankError:
            raise
        except Exception as error:
            board.fail(f"rank {self.ranks.rank} could not start its loader: {error}")
            raise

    def compare_settings(self, videos: Videos, settings: Facts) -> None:
        """Before indexing, so that a mistake does not come out hours later."""
        if board := self.ranks.board:
            names = videos.catalog.names
            facts = {"files": names if len(names) <= _MOST_NAMES else []} | settings
            self._settings = self._post(board, "settings", facts)

    def build_index(self, videos: Videos, threads: int | None) -> None:
        """Index what is new. Ranks that are at it at the same time take a share each."""
        ranks, board = self.ranks, self.ranks.board
        workers, progress = threads or ranks.cores, ranks.rank == 0
        if board:
            # First across the job. Ranks with a folder of their own then still lack the others'.
            folder = fingerprint([socket.gethostname(), str(videos.store.folder)])
            for team, parts in (("job", ranks.world_size), (folder, ranks.local_size)):
                if len(videos.unindexed()):
                    topic = f"{self._settings.ticket}/{team}"
                    for part in board.share(topic, parts, GRACE_SECONDS):
                        videos.scan(workers=workers, progress=progress, share=part, shares=parts)
        videos.scan(workers=workers, progress=progress)
        videos.settle()
        # An older index may not know yet of damage that another rank has just found.
        if doubted := sorted(self._pool_bad(videos) - videos.reasons.keys()):
            videos.rows["segment"][doubted] = -1
            videos.scan(workers=workers, progress=False)
            videos.settle()

    def compare_usable(self, videos: Videos, sampling: Facts) -> None:
        """After indexing."""
        if board := self.ranks.board:
            bad = np.array(sorted(videos.reasons), np.int64)
            skipped = bad[~videos.is_usable(bad)][:_MOST_NAMES]  # not damage met while loading
            facts = sampling | {
                "settings": self._settings.name,
                "skipped files": [videos.catalog.names[each] for each in skipped],
                "the checksum of the usable files": digest(videos.usable),
            }
            self._post(board, self._settings.name, facts)

    def rejoin(self, videos: Videos, settings: Facts, sampling: Facts) -> None:
        """Compare a loader that was made before its job began."""
        with self.working():
            self.compare_settings(videos, settings)
            self._pool_bad(videos)
            self.compare_usable(videos, sampling)

    def confirm(self, *, insist: bool) -> None:
        """Look again for ranks that were late. A peek goes on without them; an epoch does not."""
        board = self.ranks.board
        if not board or self._agree(board, GRACE_SECONDS) or not insist:
            return
        found = board.nearest(self._unconfirmed[0])
        message = (
            f"some of the {self.ranks.world_size} ranks have made no loader like rank "
            f"{self.ranks.rank}'s{f' (of the latest: {found})' if found else ''}. {ALONE}"
        )
        warnings.warn(f"waiting up to {PATIENCE_SECONDS:g} s: {message}", stacklevel=3)
        if not self._agree(board, PATIENCE_SECONDS):
            raise DataError(message)

    def _grace(self, board: Board) -> float:
        """Ranks that missed the first comparison are not waited for again by the constructor."""
        ticket = self._settings.ticket
        return GRACE_SECONDS if not ticket or board.everyone(ticket) else 0

    def _pool_bad(self, videos: Videos) -> set[int]:
        if not (board := self.ranks.board):
            return set()
        bad = sorted(videos.reasons)[:_MOST_NAMES]
        return board.pool(f"{self._settings.ticket}/bad", bad, self._grace(board))

    def _post(self, board: Board, topic: str, facts: Facts) -> Post:
        post = board.post(topic, facts)
        self._unconfirmed.append(post)
        self._agree(board, self._grace(board))
        return post

    def _agree(self, board: Board, seconds: float) -> bool:
        for post in self._unconfirmed.copy():
            if board.agree(post, seconds):
                self._unconfirmed.remove(post)
                self.ranks.count_neighbours()
            else:
                seconds = 0
        return not self._unconfirmed
