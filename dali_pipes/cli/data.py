"""The `index` and `prepare` commands."""

import statistics
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from dali_pipes.cli import options
from dali_pipes.parallel import own_cores


def index(
    path: options.Source,
    index: Annotated[Path | None, typer.Option(help="Its folder. Default: in your cache.")] = None,
    deep: Annotated[
        bool, typer.Option(help="Decode everything, for cuts, colour and damage.")
    ] = False,
    refresh: Annotated[
        bool, typer.Option(help="Look at every file's size and date again.")
    ] = False,
    workers: options.Workers = None,
    share: options.Share = None,
    root: options.Root = None,
    split: options.Split = "all",
    columns: options.Columns = None,
    classes: options.Classes = None,
    encoding: options.Encoding = None,
) -> None:
    """Index videos ahead of training, on CPUs alone, and say what they hold."""
    from dali_pipes.index.report import report
    from dali_pipes.index.videos import Videos, cache_folder
    from dali_pipes.sources import read_catalog

    part, parts = options.share_of(share)
    reading = options.list_options(root, split, columns, classes, encoding)
    catalog = read_catalog(path, cache=index or cache_folder(), **reading)
    videos, began = Videos(catalog, index, deep=deep, max_bad=1), time.perf_counter()
    if refresh:
        videos.notice_changes()
    count = videos.scan(workers=workers or own_cores(), progress=True, share=part, shares=parts)
    print(f"Indexed {count} files in {time.perf_counter() - began:.1f} s, in {videos.store.folder}")
    if parts > 1:
        print(
            f"That was part {part} of {parts}. When all are done, run it once more for the report."
        )
    else:
        videos.settle()
        print(report(videos))


def prepare(
    source: Annotated[str, typer.Argument(help=options.SOURCE_HELP, metavar="SRC")],
    destination: Annotated[
        Path, typer.Argument(help="A new folder, or one to resume.", metavar="DST")
    ],
    short_side: Annotated[int, typer.Option(help="Smaller videos are not enlarged.")] = 256,
    codec: Annotated[
        Literal["h264", "mpeg4"], typer.Option(help="mpeg4 is quicker on CPUs, and skips NVDEC.")
    ] = "h264",
    quality: Annotated[
        int | None, typer.Option(help="CRF or quantiser; lower is better. Default: by trial.")
    ] = None,
    workers: options.Workers = None,
    share: options.Share = None,
    root: options.Root = None,
    split: options.Split = None,
    columns: options.Columns = None,
    classes: options.Classes = None,
    encoding: options.Encoding = None,
) -> None:
    """Re-encode videos once for fast random access, with their labels, captions and index."""
    from dali_pipes.prepare import prepare as run
    from dali_pipes.prepare.encode import VIEW_SIZE

    part, parts = options.share_of(share)
    done = run(
        source,
        destination,
        short_side=short_side,
        codec=codec,
        quality=quality,
        workers=workers,
        share=(part, parts),
        **options.list_options(root, split, columns, classes, encoding),
    )
    for name, reason in sorted(done.skipped.items()):
        print(f"skipped {name!r}: {reason}")
    if done.skipped and not done.source_bytes:
        raise ValueError(f"none of the {len(done.skipped)} files could be prepared")
    print(
        f"Part {part} of {parts}: "
        * (parts > 1)
        + f"{len(done.psnr)} videos made, {done.kept} already there, {len(done.skipped)} skipped; "
        f"{done.encoding.codec} at quality {done.encoding.quality}"
    )
    if done.source_bytes:
        growth = done.prepared_bytes / done.source_bytes
        print(f"Size: {done.prepared_bytes / 1e6:.1f} MB, {growth:.2f}× the originals")
    if done.psnr:
        mean, least = statistics.mean(done.psnr), min(done.psnr)
        print(f"PSNR at {VIEW_SIZE}×{VIEW_SIZE}: mean {mean:.1f} dB, lowest {least:.1f} dB")
