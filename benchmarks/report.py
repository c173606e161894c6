"""Comparisons as a table, as JSON and as a plot."""

import math
import platform
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from joblib import cpu_count

from dali_pipes.benchmarks.compare import Comparison
from dali_pipes.benchmarks.work import OURS

VERSION = 1

_PACKAGES = re.compile(
    r"dali.pipes|torch(vision|codec)?|numba|numpy|av|pillow|decord2?|opencv.*|nvidia.dali.*|cupy.*"
    r"|pynvvideocodec"
)


def machine(device: str) -> dict[str, Any]:
    """The hardware and the versions."""
    import av

    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {"cpu": names[0] if names else platform.machine(), "cores": cpu_count(), "gpu": None}
    if device != "cpu":
        import torch

        found["gpu"] = torch.cuda.get_device_name(device)
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    return found | {
        "versions": {"python": platform.python_version(), "ffmpeg": av.ffmpeg_version_info}
        | versions
    }


def describe_machine(found: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    return f"{found['cpu']}, {found['cores']} cores, {found['gpu'] or 'no GPU'}\n{versions}"


def _cell(value: object) -> str:
    return str(float(f"{value:.4g}") if isinstance(value, float) else value)


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table that reads well in a terminal too."""
    cells = [list(header), *([_cell(each) for each in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(result: Comparison) -> str:
    unit, gpu = (
        "images" if result.work.kind == "image-text" else "videos",
        result.work.device != "cpu",
    )
    header = [
        "",
        f"{unit}/s",
        "spread",
        "workers",
        "CPU ms",
        "host MB",
        *["GPU MB"] * gpu,
        "first batch s",
    ]
    rows = [
        [
            name,
            f"{each.rate:.1f}",
            f"{min(each.rates):.1f}–{max(each.rates):.1f}",
            each.workers,
            f"{1000 * statistics.median(each.cpu_seconds):.1f}",
            each.host_bytes // 10**6,
            *[each.gpu_bytes // 10**6] * gpu,
            f"{each.first_batch_seconds:.1f}",
        ]
        for name, each in result.figures.items()
    ]
    lines = [result.title, "", markdown(header, rows), ""]
    if result.best_peer:
        lines.append(f"{OURS} is {result.speedup:.2f}× the fastest peer, {result.best_peer}.")
    lines += [f"Not run: {name}, as {why}." for name, why in result.missing.items()]
    lines += [
        f"Left out for all: {path!r}, which {who} cannot read."
        for path, who in result.left_out.items()
    ]
    return "\n".join(lines)


def estimate(result: Comparison, rate: float) -> str:
    """What a cluster would need to load `rate` samples a second."""
    ours = result.figures[OURS]
    cores = math.ceil(rate * statistics.median(ours.cpu_seconds))
    gpus = f"{math.ceil(rate / ours.rate)} such GPUs and " * (result.work.device != "cpu")
    return (
        f"Estimate, not a measurement: {rate:g} a second would take about {gpus}{cores} such "
        "cores, if the cost of a sample holds and storage keeps up."
    )


def as_json(result: Comparison) -> dict[str, Any]:
    plain = asdict(result)
    for name, each in result.figures.items():
        plain["figures"][name]["rate"] = each.rate
    return plain | {
        "best_peer": result.best_peer,
        "speedup": result.speedup if result.best_peer else None,
    }


def plot(results: Sequence[Comparison], caption: str, path: Path) -> None:
    """A bar for each contender, with its spread. Writing alone would dwarf the others."""
    from matplotlib.figure import Figure

    bars = [
        {name: each for name, each in one.figures.items() if "writing" not in name}
        for one in results
    ]
    heights = [len(each) + 2 for each in bars]
    figure = Figure(figsize=(8, 0.32 * sum(heights) + 0.8), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for axes, result, shown in zip(panels, results, bars, strict=True):
        rates = [each.rate for each in shown.values()]
        spread = [
            [each.rate - min(each.rates) for each in shown.values()],
            [max(each.rates) - each.rate for each in shown.values()],
        ]
        colours = [
            "#2a78d6" if name == OURS else "#9aa0a6" if each.is_peer else "#dfe3e8"
            for name, each in shown.items()
        ]
        axes.bar_label(
            axes.barh(list(shown), rates, xerr=spread, color=colours), fmt="%.1f", padding=4
        )
        axes.set_title(result.title, loc="left", fontsize=10, parse_math=False)
        axes.margins(x=0.1)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"samples a second; {caption}", fontsize=9, parse_math=False)
    figure.savefig(path, dpi=110)
