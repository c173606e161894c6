"""What the ranks of a job do together before the first batch: compare, and share the indexing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dali_pipes.errors import DataError
from dali_pipes.index.videos import Videos
from dali_pipes.loaders.ranks import GRACE_SECONDS, PATIENCE_SECONDS, Ranks
from dali_pipes.loaders.sampling import digest

Settings = Callable[[], dict[str, Any]]

_MOST_NAMES = 100_000  # for longer lists, checksums alone are compared


@contextmanager
def telling_others(ranks: Ranks) -> Iterator[None]:
    """If this rank fails, the others raise too."""
    try:
        yield
    except Exception as error:
        ranks.fail(f"rank {ranks.rank} could not start its loader: {error}")
        raise


def _agree_on_settings(videos: Videos, ranks: Ranks, settings: Settings, seconds: float) -> bool:
    names = videos.catalog.names
    listed = {"files": names if len(names) <= _MOST_NAMES else []}
    return ranks.agree("settings", listed | settings(), seconds)


def build_index(videos: Videos, ranks: Ranks, settings: Settings, threads: int | None) -> None:
    """Index what is new. Ranks that are all there take a share each."""
    together = ranks.connected and _agree_on_settings(videos, ranks, settings, GRACE_SECONDS)
    workers, progress = threads or ranks.cores, ranks.rank == 0
    # First across the job, and then across the node, in case nodes have separate folders.
    shares = {"job": (ranks.rank, ranks.world_size), "node": (ranks.local_rank, ranks.local_size)}
    for topic, (share, count) in shares.items() if ranks.connected else ():
        if together:
            videos.scan(workers=workers, progress=progress, share=share, shares=count)
        ranks.meet(topic, float("inf") if together else 0)
    videos.scan(workers=workers, progress=progress)
    videos.settle()


def compare(
    videos: Videos, ranks: Ranks, settings: Settings, sampling: dict[str, Any], *, wait: bool
) -> bool:
    """Raise if the ranks differ. Without `wait`, return False if some have not made a loader yet."""
    if not ranks.connected:
        return True
    facts = sampling | {
        "skipped files": [
            videos.catalog.names[each] for each in sorted(videos.reasons)[:_MOST_NAMES]
        ],
        "the checksum of the usable files": digest(videos.usable),
    }
    seconds = PATIENCE_SECONDS if wait else 0
    present = _agree_on_settings(videos, ranks, settings, seconds)
    # Once all are present, they may take as long as they need to index.
    agreed = ranks.agree("usable", facts, float("inf") if present else 0)
    if wait and not agreed:
        raise DataError(
            f"some of the {ranks.world_size} ranks made no loader within {PATIENCE_SECONDS} s; "
            "for a loader on one rank alone, pass rank=0 and world_size=1"
        )
    return agreed
