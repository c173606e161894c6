"""What a collection holds, as text."""

from collections import Counter

import numpy as np

from dali_pipes.decode.dali import obstacle
from dali_pipes.errors import BrokenFile
from dali_pipes.index.videos import Videos

_MOST_SHOWN = 6
_LONG_GROUP = 64  # frames between keyframes, above which most decoding is of unwanted frames


def report(videos: Videos) -> str:
    """File names are quoted, so that no character of one reaches the terminal as a command."""
    codecs: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    rates: Counter[str] = Counter()
    obstacles: Counter[str] = Counter()
    seconds, spacings, cuts, bad = [], [], [], dict(videos.reasons)
    for sample in videos.usable.tolist():
        try:
            entry = videos.entry(sample)
        except (BrokenFile, OSError) as error:
            bad[sample] = str(error)
            continue
        stream = entry.stream
        codecs[f"{stream.codec} {stream.format.pixel_format}"] += 1
        sizes["{1}×{0}".format(*stream.size)] += 1
        rates["variable" if len(entry.times) else f"{entry.rate:.4g}"] += 1
        obstacles[obstacle(entry, gpu=True, any_colour=False)] += 1
        seconds.append(entry.seconds)
        spacings.append(entry.frame_count / len(entry.keys))
        cuts += [len(entry.cuts)] * bool(entry.colour)
        if len(entry.damaged):
            bad[sample] = f"damaged in {np.diff(entry.damaged)[::2].sum()} of its frames"

    lines = [
        f"{len(seconds)} usable videos of {len(videos.catalog)}, {sum(seconds) / 3600:.2f} hours"
    ]
    if seconds:
        on_gpu = obstacles.pop("", 0)
        rows = {
            "Codecs": _commonest(codecs),
            "Sizes": _commonest(sizes),
            "Frames a second": _commonest(rates),
            "Seconds": _spread(seconds),
            "Keyframe spacing": _spread(spacings) + " frames",
            "Cuts a video": _spread(cuts) if cuts else "unknown without --deep",
            "For the GPU decoder": f"{on_gpu} videos",
            "For FFmpeg, because": _commonest(obstacles) or "none",
        }
        lines += [f"{name:<21}{text}" for name, text in rows.items()]
        if np.median(spacings) > _LONG_GROUP:
            lines.append("Keyframes are far apart: `dali-pipes prepare` will make loading quicker.")
    lines.append(f"{len(bad)} bad files" + ":" * bool(bad))
    return "\n".join(lines + [f"  {str(videos.path(each))!r}: {bad[each]}" for each in sorted(bad)])


def _commonest(counts: Counter[str]) -> str:
    shown = [f"{name} ({count})" for name, count in counts.most_common(_MOST_SHOWN)]
    others = len(counts) - len(shown)
    return ", ".join(shown) + f" and {others} more" * (others > 0)


def _spread(values: list[float] | list[int]) -> str:
    return "least {:.4g}, median {:.4g}, most {:.4g}".format(*np.percentile(values, [0, 50, 100]))
