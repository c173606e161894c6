"""One round of labelling, and `evaluate` and `embed` for its metric."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dali_pipes.errors import DataError
from dali_pipes.trainers.distributed import join_ranks, on_first_rank
from dali_pipes.trainers.logs import say
from dali_pipes.trainers.loop import fit
from dali_pipes.trainers.retrieval.settings import typed_flags
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.selection.metric import Metric, MetricLearning
from dali_pipes.trainers.selection.pool import Pool, candidates, read_pool
from dali_pipes.trainers.selection.rules import Rule, choose
from dali_pipes.trainers.selection.settings import SelectionSettings
from dali_pipes.trainers.selection.sheet import Answers, read_answers, write_sheet
from dali_pipes.trainers.settings import EmbedSettings, EvaluateSettings


def select(
    settings: SelectionSettings,
    out: Path | None,
    *,
    budget: int,
    rule: Rule = "boundary",
    count: int = 1_000_000,
    run: Path | None = None,
    **limits: Any,
) -> None:
    """Train the metric on the labels so far, and write the next `budget` pairs to `out`.

    Args:
        count: the most pairs to draw and score.
        run: a folder to keep the metric in.
        limits: `min_disagreement` and `max_similarity`.
    """
    if out is not None:
        on_first_rank(lambda: _check_new(out))
    pool = read_pool(settings.pool, settings, join_ranks(settings.device))
    answers = read_answers(settings.labels, pool, settings.encoding)
    metric = _train(settings, pool, answers, run)
    if out is None:
        return

    def write() -> None:
        known = torch.cat([answers.pairs, answers.unsure])
        rng = np.random.default_rng([settings.seed, len(known)])
        pairs = candidates(len(pool), max(count, budget), known, rng, pool.pairs)
        if not len(pairs):
            raise DataError(f"no pair of {pool.origin} is left to label")
        scores = metric.score(list(pool.features.values()), pairs)
        generator = torch.Generator().manual_seed(settings.seed)
        chosen = pairs[choose(*scores, rule, budget, generator=generator, **limits)]
        if not len(chosen):
            raise ValueError("no pair passes --min-disagreement and --max-similarity; loosen them")
        _check_new(out)
        write_sheet(out, pool, chosen)
        say(f"Wrote {len(chosen):,} of {len(pairs):,} pairs to {out}.")
        say(f"Write yes or no in its match column, and add --labels {out} to the next round.")

    on_first_rank(write)


def _check_new(out: Path) -> None:
    if out.exists():
        raise DataError(f"{out} exists, and may hold answers; choose another name")
    out.parent.mkdir(parents=True, exist_ok=True)


def _train(settings: SelectionSettings, pool: Pool, answers: Answers, run: Path | None) -> Metric:
    features = list(pool.features.values())
    metric = Metric(pool.widths, settings.width)
    metric.start_from(features)
    yes, labelled = int(answers.matches.sum()), len(answers.matches)
    if settings.labels:
        say(
            f"Read {yes:,} yes, {labelled - yes:,} no, {len(answers.unsure):,} unsure "
            f"and {answers.blank:,} blank."
        )
        if not labelled and not len(answers.unsure):
            raise DataError(f"{settings.labels[0]} has no answer in its match column")
    if not labelled:
        if run is not None:
            raise ValueError("--run keeps a trained metric, which takes --labels with answers")
        return metric
    build = partial(
        MetricLearning,
        start=metric,
        features=features,
        pairs=answers.pairs,
        matches=answers.matches,
    )
    return fit(build, settings, run).model


def _open(run: Run, source: Path | None, asked: EmbedSettings) -> tuple[Metric, Pool, Any]:
    """The run's metric, a pool (by default its own), and its settings."""
    given, checkpoint = typed_flags(asked), run.read_checkpoint()
    values, state = checkpoint["settings"] | {"device": "auto"}, checkpoint["method"]
    if source is not None and source.absolute() != Path(values["pool"]):
        values |= dict.fromkeys(("root", "split", "columns"))
    settings = SelectionSettings.parse(values | given)
    pool = read_pool(source or settings.pool, settings, join_ranks(settings.device))
    metric = Metric(pool.widths, settings.width)
    metric.load_state_dict({key.removeprefix("model."): value for key, value in state.items()})
    return metric, pool, settings


def evaluate(run: Run, asked: EvaluateSettings) -> dict[str, Any]:
    """Average precision and accuracy, in percent, on a filled-in sheet of the run's pool."""
    from sklearn.metrics import average_precision_score

    metric, pool, settings = _open(run, None, asked)
    answers = read_answers([asked.test], pool, settings.encoding)
    if not answers.matches.any():
        raise DataError(f"{asked.test} has no pair marked yes, so precision means nothing")
    overall: Tensor = metric.score(list(pool.features.values()), answers.pairs)[0]
    return {
        "pairs": len(overall),
        "matches": int(answers.matches.sum()),
        "average_precision": 100 * float(average_precision_score(answers.matches, overall)),
        "accuracy": 100 * ((overall > 0) == answers.matches).double().mean().item(),
    }


def embed(run: Run, source: Path, asked: EmbedSettings) -> dict[str, NDArray[Any]]:
    """`features` (N, p, width), the `modalities`, each sample's key and what names it."""
    metric, pool, _ = _open(run, source, asked)
    names = {"modalities": list(pool.features), "samples": pool.keys}
    names |= {name.removesuffix("s") + "s": cells for name, cells in pool.shown.items()}
    arrays = {name: np.array(cells, dtype=str) for name, cells in names.items()}
    features = metric.embed(list(pool.features.values()))
    return {"features": features.numpy(), "offset": metric.offset.detach().numpy()} | arrays
