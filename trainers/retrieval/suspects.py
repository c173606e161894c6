"""What a run says of its data: the suspect pairs as a CSV and a page, and a plot of the losses."""

import base64
import io
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import rankdata
from torch import Tensor

from dali_pipes import DataError, VideoTextLoader, presets
from dali_pipes.atomic import replacing
from dali_pipes.trainers.distributed import on_first_rank
from dali_pipes.trainers.logs import say
from dali_pipes.trainers.retrieval.data import Pairs
from dali_pipes.trainers.retrieval.losses import SUBSETS, subsets
from dali_pipes.trainers.retrieval.method import Retrieval
from dali_pipes.trainers.retrieval.mixture import Array, Mixture, posteriors
from dali_pipes.trainers.sheets import write_csv

VERSION = 1
THUMBNAIL, FRAMES = (96, 128), 3
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Suspect pairs</title>
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.4 system-ui, sans-serif; margin: 2em auto; max-width: 70em; padding: 0 1em }
table { border-collapse: collapse; width: 100% }
td, th { border-bottom: 1px solid #ddd; padding: .4em .6em; text-align: left }
img { display: block } small { color: #666 } .caption { overflow-wrap: anywhere; width: 100% }
</style>
<h1>Suspect pairs</h1>
"""


@dataclass(frozen=True)
class Verdicts:
    """The K pairs that could be read, the most suspect first."""

    rows: Tensor
    """(K,) positions in the method's `pairs`."""
    losses: Array
    """(2, K) under each model."""
    clean: Array
    """(2, K) posteriors."""
    mixtures: list[Mixture | None]
    """Of the training pairs."""


def judge(method: Retrieval) -> Verdicts:
    """Score every pair with a trained method. All ranks call this."""
    embedded = method.eval().embed(method.pairs)
    return on_first_rank(lambda: _verdicts(method, *embedded))


def _verdicts(method: Retrieval, videos: Tensor, texts: Tensor) -> Verdicts:
    readable, groups = method.pairs.readable[method.pairs.owner], []
    torch.manual_seed(method.settings.seed)
    # Held-out pairs were never fitted, so all their losses are higher. They are a random sample,
    # though, which makes their quantiles comparable with the others'.
    for group in (~method.held_out, method.held_out):
        if len(rows := (group & readable).nonzero()[:, 0]):
            losses = method.pair_losses(videos, texts, rows).numpy()
            quantile = (rankdata(losses.mean(0)) - 0.5) / len(rows)
            groups.append((rows.numpy(), losses, quantile, *posteriors(losses)))
    every, losses, quantile, clean = (np.concatenate([g[i] for g in groups], -1) for i in range(4))
    order = np.argsort(-quantile, kind="stable")
    return Verdicts(torch.from_numpy(every[order]), losses[:, order], clean[:, order], groups[0][4])


def write_reports(method: Retrieval, verdicts: Verdicts, folder: Path) -> None:
    """Write suspects.csv, suspects.html and losses.png."""
    pairs, rows = method.pairs, verdicts.rows
    owner = pairs.owner[rows]
    subset = subsets(torch.from_numpy(verdicts.clean), method.settings.threshold)
    columns: dict[str, Any] = {
        "rank": range(1, len(rows) + 1),
        "pair": pairs.ids[rows].tolist(),
        "path": [pairs.paths[video] for video in owner.tolist()],
        "caption": [pairs.texts[text] for text in pairs.text[rows].tolist()],
        "p_clean": verdicts.clean.mean(0).round(4).tolist(),
        "loss": verdicts.losses.mean(0).round(4).tolist(),
        "subset": [SUBSETS[number] for number in subset.tolist()],
        "held_out": method.held_out[rows].int().tolist(),
    }
    if pairs.spans is not None:
        columns["start"] = pairs.spans[owner, 0].tolist()
        columns["end"] = [end if end < np.inf else "" for end in pairs.spans[owner, 1].tolist()]
    columns["version"] = [VERSION] * len(rows)
    write_csv(folder / "suspects.csv", list(columns), zip(*columns.values(), strict=True))
    _plot(verdicts, ~method.held_out[rows].numpy(), folder / "losses.png")
    shown = owner[: method.settings.shown].tolist()
    pictures = _thumbnails(pairs, sorted(set(shown)))
    _write_page(columns, [pictures.get(video, "") for video in shown], folder / "suspects.html")
    say(f"Wrote suspects.csv, suspects.html and losses.png in {folder}")


def _write_page(columns: dict[str, Any], pictures: list[str], page: Path) -> None:
    lines = [
        f"<p>The {len(pictures):,} of {len(columns['rank']):,} pairs whose captions fit worst. "
        "suspects.csv has them all. Rare but right captions come high too.</p>",
        "<table><tr><th>Rank<th>Frames<th>Caption<th>P(clean)<th>Loss",
    ]
    for row, picture in enumerate(pictures):
        cell = {name: escape(str(column[row])) for name, column in columns.items()}
        span = f", from {cell['start']} s" if "start" in cell else ""
        image = f'<img alt="" src="data:image/jpeg;base64,{picture}">' if picture else ""
        lines.append(
            f'<tr><td>{row + 1}<td>{image}<td class="caption"><bdi>{cell["caption"]}</bdi><br>'
            f"<small>{cell['path']}{span}, pair {cell['pair']}</small>"
            f"<td>{columns['p_clean'][row]:.3f}<td>{columns['loss'][row]:.2f}"
        )
    with replacing(page) as file:
        file.write((_HEAD + "\n".join(lines) + "\n</table>\n").encode(errors="backslashreplace"))


def _thumbnails(pairs: Pairs, videos: list[int]) -> dict[int, str]:
    """A strip of frames for each video that can be read, as a JPEG in base64."""
    recipe = presets.evaluation(1, stride=None)
    recipe |= {"frames": FRAMES, "size": THUMBNAIL}
    recipe |= {"dtype": torch.uint8, "device": "cpu", "rank": 0, "world_size": 1}
    # Arrays may name files that are here.
    present = {Path(pairs.paths[v]).absolute(): v for v in videos if _is_file(pairs.paths[v])}
    pictures = {}
    try:
        if videos and pairs.open is not None and pairs.listed is not None:
            loader = pairs.open(16, sampler=pairs.listed[videos].tolist(), **recipe)
            video_of: Any = range(len(pairs.paths))
        elif present:
            loader = VideoTextLoader(list(present), 16, captions=None, max_bad=1, **recipe)
            video_of = [present[path] for path in loader.paths]
        else:
            return {}
        with loader:
            for batch in loader:
                for row in (~batch.filler).nonzero()[:, 0].tolist():
                    different = np.unique(batch.frame_index[row, 0].numpy(), return_index=True)[1]
                    strip = batch.clips[row, 0][:, different].permute(2, 1, 3, 0).flatten(1, 2)
                    Image.fromarray(strip.numpy()).save(jpeg := io.BytesIO(), "JPEG", quality=80)
                    pictures[video_of[batch.video[row]]] = base64.b64encode(
                        jpeg.getvalue()
                    ).decode()
    except DataError as error:
        say(f"The page of suspects lacks some thumbnails: {error}")
    return pictures


def _is_file(path: str) -> bool:
    return len(path) < 4096 and "\0" not in path and Path(path).is_file()


def _plot(verdicts: Verdicts, trained: Any, picture: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for name, axes, losses, mixture in zip(
        "AB", panels, verdicts.losses[:, trained], verdicts.mixtures, strict=True
    ):
        _, edges, _ = axes.hist(losses, bins=40, color="lightgrey", label="training pairs")
        axes.set(xlabel="loss of a pair", title=f"Model {name}: no two groups, all clean")
        if mixture is not None:
            grid = np.linspace(edges[0], edges[-1], 300)
            counts = np.exp(mixture.log_densities(grid)) * len(losses) * (edges[1] - edges[0])
            for curve, label, share in zip(counts.T, ("low", "high"), mixture.weights, strict=True):
                axes.plot(grid, curve, label=f"{label} losses, {share:.0%}")
            if (doubted := grid[mixture.clean(grid) <= 0.5]).size:
                axes.axvline(doubted[0], color="black", linestyle=":", label="P(clean) = 0.5")
            axes.set(title=f"Model {name}: separation {mixture.separation:.1f}")
        axes.legend()
    panels[0].set(ylabel="pairs")
    with replacing(picture) as file:
        figure.savefig(file, format="png", dpi=120)
