"""The deep scan: decodes a whole video once, for its cuts, mean colour and damaged ranges."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dali_pipes.decode import ffmpeg
from dali_pipes.decode.convert import thumbnails
from dali_pipes.decode.packets import StaleEntry
from dali_pipes.errors import BrokenFile
from dali_pipes.index import shots
from dali_pipes.index.entry import LEADING, Entry
from dali_pipes.index.scan import scan
from dali_pipes.media import MediaFile


def deep_scan(file: MediaFile, entry: Entry) -> Entry:
    """Return `entry` with `colour`, `cuts` and `damaged` filled in, or raise `BrokenFile`."""
    try:
        return _survey(file, entry)
    except StaleEntry:  # its timestamps may be the lie
        try:
            return _survey(file, scan(file, decode=True))
        except StaleEntry as error:
            raise BrokenFile(f"damaged: {error}") from error


def _survey(file: MediaFile, entry: Entry) -> Entry:
    troubles: dict[int, str] = {}
    numbers, count = entry.packets["frame"], entry.frame_count
    colours = np.full((count, 3), np.nan, np.float32)
    finder, seen = shots.CutFinder(), []

    run = np.arange(len(numbers))
    played = ffmpeg.play_runs(file, entry, [run], troubles.setdefault, rough=True)
    visible = (each for each in played if each.pts is not None and 0 <= numbers[each.pts] < count)
    for packet, thumbnail in thumbnails(visible, entry.stream, shots.HEIGHT, shots.WIDTH):
        seen.append(int(numbers[packet]))
        colours[seen[-1]] = thumbnail.reshape(3, -1).sum(1)
        finder.add(thumbnail)

    order = np.array(seen, np.int32)
    disordered = order[1:][np.diff(order) <= 0]
    lost = entry.shown[np.r_[np.flatnonzero(np.isnan(colours[:, 0])), disordered]]
    if len(lost) and not troubles:
        raise StaleEntry("its frames do not come out as indexed")
    bad = _tainted(entry, np.r_[lost, list(troubles)].astype(np.int64))
    if bad.all():
        raise BrokenFile(f"damaged: {next(iter(troubles.values()))}")
    cuts = order[finder.finish()]
    colour = colours[~bad].mean(0, np.float64) / (shots.HEIGHT * shots.WIDTH)
    return replace(
        entry,
        colour=tuple(colour.tolist()),
        cuts=cuts[~bad[cuts] & ~bad[cuts - 1]],
        damaged=np.flatnonzero(np.diff(bad, prepend=False, append=False)).astype(np.int32),
    )


def _tainted(entry: Entry, packets: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The frames that may refer to these packets.

    A decoder may notice damage some pictures late, so the whole group of pictures counts, with
    the pictures that lead the next group.
    """

    def group_of(packets: NDArray[np.integer]) -> NDArray[np.int64]:
        leading = entry.packets["flags"][packets] & LEADING > 0
        return np.searchsorted(entry.keys, packets, "right") - 1 - leading

    hit = np.zeros(len(entry.keys), bool)
    hit[group_of(packets)] = True
    own = np.searchsorted(entry.keys, entry.shown, "right") - 1
    return hit[own] | hit[group_of(entry.shown)]
