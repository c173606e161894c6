"""The `train retrieval`, `search` and `select-pairs` commands."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dali_pipes.cli import options
from dali_pipes.cli.train import Config, Out, RunFolder, needing_extra, train
from dali_pipes.errors import DataError
from dali_pipes.trainers.flags import with_flags
from dali_pipes.trainers.retrieval.settings import RetrievalSettings
from dali_pipes.trainers.selection.settings import SelectionSettings


@train.command()
@with_flags(RetrievalSettings)
def retrieval(
    data: Annotated[
        Path | None, typer.Argument(help="Captioned videos, or an .npz file of features.")
    ] = None,
    out: Out = None,
    config: Config = None,
    demo: Annotated[bool, typer.Option("--demo", help="Train on generated videos.")] = False,
    **flags: Any,
) -> None:
    """Train video-text retrieval through wrong captions, and list the suspect ones."""
    if demo:
        if data is not None or config is not None:
            raise ValueError("--demo makes its own data and settings; leave out DATA and --config")
        with needing_extra():
            from dali_pipes.trainers.retrieval.demo import run_demo

            run_demo(out or Path("runs/retrieval-demo"), flags)
        return
    if out is None or (data is None and config is None):
        raise ValueError("give DATA and --out FOLDER, or try --demo")
    settings = RetrievalSettings.load(config, **flags, **({"data": data} if data else {}))
    with needing_extra():
        from dali_pipes.trainers.retrieval import commands

        commands.train(settings, out)


def search(
    run: RunFolder,
    text: Annotated[list[str] | None, typer.Option(help="Find videos. May be repeated.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="Find captions. Likewise.")] = None,
    among: Annotated[
        Path | None, typer.Option("--in", help="What to search. Default: the run's data.")
    ] = None,
    k: Annotated[int, typer.Option("--top", "-k", min=1, help="Results for each query.")] = 10,
    root: options.Root = None,
    split: options.Split = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where it runs.")] = "auto",
) -> None:
    """Find the videos that fit a text, or the captions that fit a video. Prints JSON Lines."""
    texts, videos = text or [], video or []
    if not (texts or videos) or not all(map(str.strip, texts)):
        raise ValueError("give --text with some words, or --video FILE")
    with needing_extra():
        from dali_pipes.trainers.retrieval.commands import Retriever

        retriever = Retriever(run, device=device)
        pairs = retriever.read(among, root=root, split=split, columns=columns, encoding=encoding)
        results = retriever.by_text(texts, pairs, k) if texts else []
        results += [retriever.by_video(path, pairs, k) for path in videos]
    for query, found in zip([*texts, *map(str, videos)], results, strict=True):
        for rank, result in enumerate(found, 1):
            print(json.dumps({"query": query, "rank": rank} | result, ensure_ascii=False))


@with_flags(SelectionSettings)
def select_pairs(
    pool: Annotated[Path, typer.Argument(help="An .npz file of features, or captioned videos.")],
    out: Annotated[Path | None, typer.Option(help="The CSV file to write, for labelling.")] = None,
    budget: Annotated[int, typer.Option(min=1, help="The most pairs to choose.")] = 200,
    labels: Annotated[
        list[Path] | None,
        typer.Option(help="A filled-in CSV file, or a folder of them. Repeatable."),
    ] = None,
    rule: Annotated[
        Literal["boundary", "disagreement", "random"], typer.Option(help="How to choose.")
    ] = "boundary",
    min_disagreement: Annotated[float | None, typer.Option(help="Its θ1. Default: 0.")] = None,
    max_similarity: Annotated[float | None, typer.Option(help="Its θ2. Default: 0.")] = None,
    candidates: Annotated[
        int, typer.Option(min=1, max=50_000_000, help="The most pairs to draw and score.")
    ] = 1_000_000,
    run: Annotated[
        Path | None, typer.Option(help="A folder to keep the trained metric in.")
    ] = None,
    **flags: Any,
) -> None:
    """Choose the pairs of samples that are most worth labelling, given the labels so far."""
    if out is None and run is None:
        raise ValueError("give --out FILE.csv to choose pairs, or --run FOLDER to keep the metric")
    given = {"min_disagreement": min_disagreement, "max_similarity": max_similarity}
    limits = {name: value for name, value in given.items() if value is not None}
    if limits and rule != "disagreement":
        raise ValueError("--min-disagreement and --max-similarity are for --rule disagreement")
    files = [file for place in labels or () for file in _sheets(place)]
    settings = SelectionSettings.load(pool=pool, labels=files, **flags)
    with needing_extra():
        from dali_pipes.trainers.selection.commands import select

        select(settings, out, budget=budget, rule=rule, count=candidates, run=run, **limits)


def _sheets(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    # Names with a dot or ~ in front are editors' locks. Workbooks get their own message.
    suffixes = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".numbers")
    found = [p for p in place.iterdir() if p.suffix.lower() in suffixes and p.name[0] not in ".~"]
    saved = {p.stem for p in found if p.suffix.lower() in suffixes[:2]}
    if not found:
        raise DataError(f"{place} has no CSV file")
    return sorted(p for p in found if p.suffix.lower() in suffixes[:2] or p.stem not in saved)
