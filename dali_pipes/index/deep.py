"""The deep scan: decodes a whole video once, for its cuts, mean colour and damaged ranges."""

from dali_pipes.index.entry import Entry
from dali_pipes.media import MediaFile


def deep_scan(file: MediaFile, entry: Entry) -> Entry:
    """Return `entry` with `colour`, `cuts` and `damaged` filled in."""
    raise NotImplementedError
