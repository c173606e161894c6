"""Training, `evaluate`, `embed` and `search` for a retrieval run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dali_pipes.errors import DataError
from dali_pipes.trainers.distributed import join_ranks, on_first_rank
from dali_pipes.trainers.loop import fit
from dali_pipes.trainers.pretrained import cached, weights_digest
from dali_pipes.trainers.ranking import retrieval_scores, top_matches
from dali_pipes.trainers.retrieval import data
from dali_pipes.trainers.retrieval.method import Retrieval, check_frozen, pairs_to_score
from dali_pipes.trainers.retrieval.model import SIDES, Encoders, Twins, joined
from dali_pipes.trainers.retrieval.settings import MACHINE, READING, RetrievalSettings, typed_flags
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.settings import EmbedSettings, EvaluateSettings


def train(settings: RetrievalSettings, out: Path) -> Retrieval:
    """Train or resume in `out`, and write the reports on its data."""
    from dali_pipes.trainers.retrieval.suspects import judge, write_reports

    method = fit(Retrieval, settings, out)
    verdicts = judge(method)
    on_first_rank(lambda: write_reports(method, verdicts, out))
    return method


class Retriever:
    """A run's two models at their best epoch. Its embeddings are unit vectors, on the CPU."""

    def __init__(self, run: Run | str | Path, **machine: Any) -> None:
        run = run if isinstance(run, Run) else Run(run)
        if run.trainer != "retrieval":
            raise DataError(f"{run.folder} is a run of the {run.trainer} trainer, not of retrieval")
        device = join_ranks(machine.get("device", "auto"))
        checkpoint: Any = on_first_rank(lambda: run.read_checkpoint() | {"optimizer": None})
        state = checkpoint["best"] or checkpoint["method"]
        self.settings = RetrievalSettings.parse(
            checkpoint["settings"] | {"device": "auto"} | machine
        )
        if self.settings.trains("video"):  # The run has replaced them, so their file may be gone.
            self.settings = self.settings.model_copy(update={"weights": None})
        self.encoders = Encoders(self.settings, device)
        check_frozen(self.encoders, state["_extra_state"])
        widths = {side: len(state[f"model.{side}.0.centre"]) for side in SIDES}
        self.model = Twins(widths, self.settings)
        weights = {k.removeprefix("model."): v for k, v in state.items() if k.startswith("model.")}
        self.model.load_state_dict(weights)
        self.model.to(device).eval()

    def read(
        self, source: Path | None = None, captions: bool = False, **options: Any
    ) -> data.Pairs:
        """A source's videos and any captions. By default, those that the run was trained on."""
        settings, given = self.settings, {k: v for k, v in options.items() if v is not None}
        known = settings.model_dump(include=READING)
        if source is not None:
            source = source.expanduser().absolute()
            known |= {"split": None}
            if source == settings.val:
                known |= {"root": settings.val_root or settings.root}
            elif source != settings.data:
                known = {}
        return data.read_pairs(source or settings.data, self.encoders, known | given, captions)

    def videos(self, pairs: data.Pairs) -> Tensor:
        """(N, 2, width). A trained encoder's are cached too, so that a second search is quick."""
        if "video" in pairs.features:
            return data.embed_videos(self.model, pairs, self.encoders)

        def compute() -> dict[str, Tensor]:
            embedded = data.embed_videos(self.model, pairs, self.encoders)
            return {"videos": embedded, "readable": pairs.readable}

        key = {"model": weights_digest(self.model.video)} | data.video_key(pairs, self.encoders)
        found = cached(key, compute, self.settings.cache)
        pairs.readable = found["readable"]
        return found["videos"]

    def texts(self, pairs: data.Pairs) -> Tensor:
        """(U, 2, width), for `pairs.texts`."""
        return data.embed_texts(self.model, pairs, self.encoders)

    def by_text(self, queries: Sequence[str], pairs: data.Pairs, k: int = 10) -> list[list[dict]]:
        """For each query, the best `k` videos of `pairs`: "score", "path", "start", "end"."""
        if self.settings.from_arrays:
            embedded = self.texts(pairs)[_rows(queries, pairs.texts, "caption", pairs)]
        else:
            embedded = data.embed_queries(self.model, list(queries), self.encoders)
        videos = self.videos(pairs)
        usable = pairs.readable.nonzero()[:, 0]
        scores, found = top_matches(joined(embedded), joined(videos[usable]), k)
        return _results(scores, usable[found], lambda video: _describe(pairs, video))

    def by_video(self, path: Path, pairs: data.Pairs, k: int = 10) -> list[dict]:
        """The best `k` captions of `pairs` for one video: "score" and "caption"."""
        if not pairs.texts:
            raise DataError(f"{pairs.origin} has no captions to search")
        if self.settings.from_arrays:
            embedded = self.videos(pairs)[_rows([str(path)], pairs.paths, "path", pairs)]
        else:
            embedded = self.videos(query := self.read(path))
            if len(query.paths) != 1 or not query.readable.all():
                raise DataError(f"{path} is not one readable video")
        scores, found = top_matches(joined(embedded), joined(self.texts(pairs)), k)
        return _results(scores, found, lambda text: {"caption": pairs.texts[text]})[0]


def _rows(queries: Sequence[str], known: list[str], kind: str, pairs: data.Pairs) -> list[int]:
    if missing := [query for query in queries if query not in known]:
        raise DataError(
            f"{missing[0]!r} is not a {kind} in {pairs.origin}, and a run that was trained on "
            "features has no encoder for new ones"
        )
    return [known.index(query) for query in queries]


def _results(scores: Tensor, found: Tensor, describe: Any) -> list[list[dict]]:
    return [
        [{"score": round(score, 4)} | describe(row) for score, row in zip(*each, strict=True)]
        for each in zip(scores.tolist(), found.tolist(), strict=True)
    ]


def _describe(pairs: data.Pairs, video: int) -> dict[str, Any]:
    if pairs.spans is None:
        return {"path": pairs.paths[video]}
    start, end = pairs.spans[video].tolist()
    return {"path": pairs.paths[video], "start": start, "end": end if end < np.inf else None}


def _open(run: Run, source: Path, asked: EmbedSettings, captions: bool) -> tuple[Retriever, Any]:
    flags = typed_flags(asked)
    retriever = Retriever(run, **{name: flags.pop(name) for name in MACHINE & flags.keys()})
    return retriever, retriever.read(source, captions, **flags)


def evaluate(run: Run, asked: EvaluateSettings) -> dict[str, Any]:
    """R@1, 5 and 10 and the median rank, in both directions."""
    retriever, pairs = _open(run, asked.test, asked, captions=True)
    videos, texts, owner, ids = pairs_to_score(
        pairs, retriever.videos(pairs), retriever.texts(pairs)
    )
    counts = {"videos": len(videos), "captions": len(texts)}
    counts["skipped_videos"] = len(pairs.skipped) + int((~pairs.readable).sum())
    return counts | retrieval_scores(videos, texts, owner, text_ids=ids)


def embed(run: Run, source: Path, asked: EmbedSettings) -> dict[str, NDArray[Any]]:
    """`features`, `paths` and `skipped`; with captions, `text_features`, `captions` and `owner`."""
    retriever, pairs = _open(run, source, asked, captions=False)
    videos, paths = retriever.videos(pairs), np.array(pairs.paths, dtype=str)
    readable = pairs.readable.numpy()
    arrays = {
        "features": joined(videos).numpy()[readable],
        "paths": paths[readable],
        "skipped": np.array([*pairs.skipped, *paths[~readable]], dtype=str),
    }
    if pairs.spans is not None:
        arrays["spans"] = pairs.spans.numpy()[readable]
    if pairs.texts:
        _, texts, owner, ids = pairs_to_score(pairs, videos, retriever.texts(pairs))
        captions = np.array(pairs.texts, dtype=str)[ids.numpy()]
        arrays |= {"text_features": texts.numpy(), "captions": captions, "owner": owner.numpy()}
    return arrays
