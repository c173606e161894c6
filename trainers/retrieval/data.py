"""Video-caption pairs, from files or from arrays, with what frozen encoders make of them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, AnyStr

import numpy as np
import torch
from torch import Tensor

from dali_pipes import DataError, VideoTextLoader, presets
from dali_pipes.index.videos import cache_folder
from dali_pipes.sources import Catalog, read_catalog
from dali_pipes.trainers.arrays import Arrays
from dali_pipes.trainers.distributed import collect
from dali_pipes.trainers.logs import progress_bar, say
from dali_pipes.trainers.pretrained import cached, encode_texts, files_digest, texts_digest
from dali_pipes.trainers.retrieval.model import Encoders, Twins, pool
from dali_pipes.trainers.retrieval.settings import is_arrays
from dali_pipes.trainers.step import autocast

PIXELS_AT_ONCE = 64 * 224 * 224
ROWS_AT_ONCE = 4096


@dataclass
class Pairs:
    """N videos, U different captions and the P pairs of them. Tensors are on the CPU."""

    origin: Path
    paths: list[str]
    texts: list[str]
    owner: Tensor
    """(P,) positions in `paths`."""
    text: Tensor
    """(P,) positions in `texts`."""
    ids: Tensor
    """(P,) rising: each pair's number in the source, whatever was skipped."""
    readable: Tensor
    """(N,) False where decoding failed."""
    features: dict[str, Tensor] = field(default_factory=dict)
    """Of each frozen side: "video" is (N, D) or (N, T, D), and "text" is (U, D)."""
    open: Callable[..., VideoTextLoader] | None = None
    """Makes a loader of the source, from a batch size and keywords. Arrays have none."""
    listed: Tensor | None = None
    """(N,) each video's position in the source."""
    spans: Tensor | None = None
    """(N, 2) seconds, if the source lists parts of videos."""
    skipped: list[str] = field(default_factory=list)
    root: str = ""
    """What stands before the names that the source gives, in `paths`."""


def read_pairs(
    source: Path, encoders: Encoders, options: Mapping[str, Any], captions: bool = True
) -> Pairs:
    """Read a source and run the frozen encoders, or take their features from the cache.

    Args:
        options: the loader's `root`, `split`, `columns` and `encoding`.
        captions: whether the source must have them.
    """
    settings = encoders.settings
    if is_arrays(source) != settings.from_arrays:
        kind = "an .npz file of features" if settings.from_arrays else "videos"
        raise DataError(f"the run was trained on {kind}, and {source} is not that")
    if settings.from_arrays:
        if options.get("split"):
            raise ValueError(f"{source} has no splits; give a file for each")
        return _read_arrays(source, settings.pooling, captions)

    catalog = read_catalog(source, cache=settings.index or cache_folder(), **options)
    if captions and not any(catalog.captions or ()):
        raise DataError(f"{source} has no captions; give a list of them, or --columns caption=NAME")
    captions = any(catalog.captions or ())
    keywords = settings.model_dump(include={"threads", "index"}) | dict(options)
    keywords |= {"device": encoders.device, "captions": "first" if captions else None}
    open_loader: Callable[..., VideoTextLoader] = partial(VideoTextLoader, source, **keywords)
    with open_loader(1, drop_last=False) as loader:
        files, skipped = loader.paths, list(map(str, loader.skipped))
        own, ids = (loader.captions, loader.pair_ids) if captions else ([()] * len(files), [])
    owner = torch.arange(len(files)).repeat_interleave(torch.tensor([len(each) for each in own]))
    texts, text = _distinct([str(caption) for each in own for caption in each])
    numbers = torch.tensor([number for each in ids for number in each], dtype=torch.int64)
    readable = torch.ones(len(files), dtype=torch.bool)
    pairs = Pairs(source, list(map(str, files)), texts, owner, text, numbers, readable)
    pairs.open, pairs.skipped, pairs.root = open_loader, skipped, os.path.join(catalog.root, "")
    pairs.listed = _listed(catalog, files, ids)
    if catalog.spans is not None:
        pairs.spans = torch.from_numpy(catalog.spans)[pairs.listed]

    if not settings.trains("video"):
        key = {"weights": encoders.frozen["video"]} | video_key(pairs, encoders)
        compute = partial(over_videos, pairs, encoders, partial(_frame_features, encoders))
        found = cached(key, compute, settings.cache)
        pairs.features["video"] = pool(found["outputs"], settings.pooling)
        pairs.readable = found["readable"]
        if damaged := (~pairs.readable).nonzero()[:, 0].tolist():
            say(f"Leaving out {len(damaged):,} damaged videos, such as {files[damaged[0]]}")
    if texts and not settings.trains("text"):
        key = {"weights": encoders.frozen["text"], "texts": texts_digest(texts)}
        key |= settings.model_dump(include={"text_encoder", "max_tokens", "precision"})
        encode = partial(encode_texts, encoders.text, texts, encoders.device, settings.precision)
        pairs.features |= cached(key, lambda: {"text": encode()}, settings.cache)
    return pairs


def video_key(pairs: Pairs, encoders: Encoders) -> dict[str, Any]:
    """All that decides what the video encoder sees of `pairs`."""
    key = encoders.settings.model_dump(include={"video_encoder", "frames", "stride", "precision"})
    return key | {
        "files": files_digest(map(Path, pairs.paths)),
        "spans": None if pairs.spans is None else texts_digest(map(str, pairs.spans.tolist())),
        "pictures": asdict(encoders.video.preprocessing),
        "by_frame": encoders.video.by_frame,
    }


def _listed(catalog: Catalog, files: list[Path], ids: list[range]) -> Tensor:
    """Where each usable video stands in its source."""
    if ids:
        ends = np.cumsum([len(each) for each in catalog.captions or ()])
        return torch.from_numpy(np.searchsorted(ends, [each.start for each in ids], "right"))
    usable = set(files)
    listed = [i for i, name in enumerate(catalog.names) if catalog.root / name in usable]
    if len(listed) != len(files):
        raise DataError(
            f"some listed parts of the videos in {catalog.root} lie past their ends; "
            "`dali-pipes index` names them"
        )
    return torch.tensor(listed)


def _distinct(captions: list[AnyStr]) -> tuple[list[AnyStr], Tensor]:
    places: dict[AnyStr, int] = {}
    text = [places.setdefault(caption, len(places)) for caption in captions]
    return list(places), torch.tensor(text, dtype=torch.int64)


def _read_arrays(source: Path, pooling: str, needs_texts: bool) -> Pairs:
    arrays = Arrays(source)
    videos = arrays.features("features", (2, 3))
    if pooling == "sequence" and videos.ndim == 2:
        raise arrays.wrong("features", "(videos, frames, D) for --pooling sequence")
    paths = arrays.strings("paths", len(videos)) or [f"video {i}" for i in range(len(videos))]
    features, nothing = {"video": pool(videos, pooling)}, torch.zeros(0, dtype=torch.int64)
    readable = torch.ones(len(videos), dtype=torch.bool)
    if not needs_texts and "text_features" not in arrays.arrays:
        return Pairs(source, paths, [], nothing, nothing, nothing, readable, features)
    rows = arrays.features("text_features")
    ids = owner = torch.arange(len(rows))
    if "owner" in arrays.arrays:
        owner = arrays.positions("owner", (len(rows),), len(videos))
    elif len(rows) != len(videos):
        raise DataError(
            f"{source} has {len(videos)} videos and {len(rows)} texts; "
            "add `owner`, the row of each text's video"
        )
    # Equal rows are one caption, whatever they are called.
    _, text = _distinct([row.tobytes() for row in rows.numpy()])
    first = np.unique(text.numpy(), return_index=True)[1]
    captions = arrays.strings("captions", len(rows))
    texts = [captions[row] if captions else f"text {row}" for row in first.tolist()]
    return Pairs(source, paths, texts, owner, text, ids, readable, features | {"text": rows[first]})


def _frame_features(encoders: Encoders, batch: Any) -> Tensor:
    """(B, T, D). A frame that is held, as an image's only one is, is encoded once."""
    clips = batch.clips[:, 0]
    if not encoders.video.by_frame:
        return encoders.video(clips)
    new = batch.frame_index[:, 0].diff(prepend=batch.frame_index[:, 0, :1] - 1) != 0
    features = encoders.video.network(clips.transpose(1, 2)[new])
    return features[new.flatten().cumsum(0) - 1].unflatten(0, new.shape)


@torch.no_grad()
def over_videos(
    pairs: Pairs, encoders: Encoders, compute: Callable[[Any], Tensor]
) -> dict[str, Tensor]:
    """`compute` on batches of central clips, shared between ranks.

    Returns:
        "outputs" (N, ...) in float32, and "readable" (N,): False where they are only zeros.
    """
    assert pairs.open is not None
    settings, how = encoders.settings, encoders.video.preprocessing
    recipe = presets.evaluation(1, stride=settings.stride, zoom=how.zoom) | how.keywords()
    batch_size = min(max(PIXELS_AT_ONCE // (settings.frames * how.size**2), 1), 256)
    videos, outputs = [], []
    with pairs.open(batch_size, frames=settings.frames, **recipe) as loader, progress_bar() as bar:
        _check_unchanged(pairs, loader)
        task = bar.add_task("videos", total=len(loader), figures="")
        for batch in loader:
            with autocast(encoders.device, settings.precision):
                outputs.append(compute(batch).float()[~batch.filler].cpu())
            videos.append(batch.video[~batch.filler].cpu())
            bar.advance(task)
    video, found = collect(torch.cat(videos), torch.cat(outputs))
    if not found.isfinite().all():
        path = pairs.paths[video[found.flatten(1).isfinite().all(1).byte().argmin()]]
        raise ValueError(f"the video encoder's output for {path} is not finite")
    whole = found.new_zeros(len(pairs.paths), *found.shape[1:]).index_copy(0, video, found)
    return {"outputs": whole, "readable": torch.isin(torch.arange(len(whole)), video)}


def _check_unchanged(pairs: Pairs, loader: VideoTextLoader) -> None:
    if list(map(str, loader.paths)) != pairs.paths:
        raise DataError(f"the usable videos of {pairs.origin} changed while they were being read")


@torch.no_grad()
def embed_videos(model: Twins, pairs: Pairs, encoders: Encoders) -> Tensor:
    """(N, 2, width) on the CPU. This also brings `pairs.readable` up to date."""
    if "video" in pairs.features:
        return _embed_features(model, "video", pairs, encoders.device)
    found = over_videos(pairs, encoders, lambda batch: model("video", batch.clips[:, 0]))
    pairs.readable = found["readable"]
    return found["outputs"]


@torch.no_grad()
def embed_texts(model: Twins, pairs: Pairs, encoders: Encoders) -> Tensor:
    """(U, 2, width) on the CPU."""
    if "text" in pairs.features:
        return _embed_features(model, "text", pairs, encoders.device)
    return embed_queries(model, pairs.texts, encoders)


@torch.no_grad()
def embed_queries(model: Twins, texts: list[str], encoders: Encoders) -> Tensor:
    """(U, 2, width) on the CPU, for any texts."""

    def forward(**tokens: Tensor) -> Tensor:
        return model(
            "text", tokens if encoders.settings.trains("text") else encoders.text(**tokens)
        )

    return encode_texts(
        encoders.text, texts, encoders.device, encoders.settings.precision, forward=forward
    )


def _embed_features(model: Twins, side: str, pairs: Pairs, device: torch.device) -> Tensor:
    features, wanted = pairs.features[side], len(getattr(model, side)[0].centre)
    if features.shape[-1] != wanted:
        raise DataError(
            f"{pairs.origin} has {side} features of width {features.shape[-1]}, not {wanted}"
        )
    return torch.cat([model(side, rows.to(device)).cpu() for rows in features.split(ROWS_AT_ONCE)])
