"""`dali-pipes bench`: chooses the files, runs the workloads, and writes the results as it goes."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

import dali_pipes
from dali_pipes import synthetic
from dali_pipes.atomic import replacing
from dali_pipes.benchmarks import report, scaling
from dali_pipes.benchmarks.compare import Comparison, compare
from dali_pipes.benchmarks.work import Kind, Work
from dali_pipes.media import open_container
from dali_pipes.sources import ListOptions, read_catalog


class Results:
    """Prints each result, and keeps `bench.json`, `bench.md` and `bench.png` up to date."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._machine = folder, report.machine(device)
        self._comparisons: list[Comparison] = []
        self._tables: dict[str, list[dict[str, Any]]] = {}
        self._texts: list[str] = []
        folder.mkdir(parents=True, exist_ok=True)
        self.say(report.describe_machine(self._machine))

    def say(self, text: str) -> None:
        print(text, end="\n\n", flush=True)
        self._texts.append(text)
        content = {
            "version": report.VERSION,
            "machine": self._machine,
            "comparisons": [report.as_json(each) for each in self._comparisons],
            "tables": self._tables,
        }
        for name, written in (
            ("bench.json", json.dumps(content, indent=1)),
            ("bench.md", "\n\n".join(self._texts)),
        ):
            with replacing(self._folder / name) as file:
                file.write(written.encode(errors="backslashreplace") + b"\n")

    def add_comparison(self, result: Comparison) -> None:
        self._comparisons.append(result)
        self.say(report.table(result))
        caption = report.describe_machine(self._machine).partition("\n")[0]
        report.plot(self._comparisons, caption, self._folder / "bench.png")

    def add_table(self, title: str, rows: list[dict[str, Any]]) -> None:
        self._tables[title] = rows
        self.say(
            f"{title}\n\n" + report.markdown(list(rows[0]), [list(row.values()) for row in rows])
        )


def frame_size(path: Path) -> tuple[int, int]:
    """A video's stored height and width."""
    with open_container(path) as container:
        decoder = container.streams.video[0].codec_context
        return decoder.height, decoder.width


def sample_files(
    source: str, kind: Kind, count: int, scratch: Path, options: ListOptions
) -> list[str]:
    """Up to `count` usable files, spread over the source. Peers need a tar's members unpacked."""
    images = kind == "image-text"
    catalog = read_catalog(source, media="image" if images else "video", **options)
    paths = []
    for sample in np.unique(np.linspace(0, len(catalog) - 1, count).astype(int)).tolist():
        path = catalog.root / catalog.names[sample]
        if catalog.archives and catalog.archives[sample] and catalog.extents is not None:
            offset, size = catalog.extents[sample].tolist()
            path = scratch / f"{sample}{path.suffix}"
            np.fromfile(
                catalog.root / catalog.archives[sample], np.uint8, size, offset=offset
            ).tofile(path)
        paths.append(path)
    make = dali_pipes.ImageTextLoader if images else dali_pipes.VideoTextLoader
    with make(list(dict.fromkeys(paths)), 1, captions=None, max_bad=1, device="cpu") as loader:
        return [str(path) for path in loader.paths]


def run(
    source: str | None,
    workloads: Sequence[str],
    template: Work,
    *,
    out: Path,
    files: int,
    peers: Sequence[str] | None,
    repeats: int,
    seconds: float,
    target_rate: float,
    say: Callable[[str], object],
    options: ListOptions,
) -> None:
    """`template` gives every setting of the work but its kind and its files."""
    results = Results(out, template.device)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def work_of(kind: Kind) -> Work:
            given = source or _generated(kind, scratch, results)
            count = files * (8 if kind == "image-text" else 1)
            paths = sample_files(given, kind, count, scratch, options)
            return replace(template, kind=kind, paths=paths)

        for name in workloads:
            if name in get_args(Kind):
                work = work_of(name)  # type: ignore[arg-type]
                title = (
                    f"{name}: {len(work.paths)} files, size {work.size}, batch {work.batch_size}"
                )
                result = compare(
                    title, work, peers=peers, repeats=repeats, seconds=seconds, say=say
                )
                results.add_comparison(result)
                results.say(report.estimate(result, target_rate))
            elif name == "operators":
                from dali_pipes.benchmarks import operators

                results.add_table(
                    "Operators, fused and unfused", operators.measure(template.device)
                )
            elif name == "index":
                from dali_pipes.benchmarks import indexing

                results.add_table("The index at scale", indexing.measure())
            elif name == "scaling":
                results.add_table(
                    "Threads and ranks", scaling.scaling(work_of("quadruple"), seconds)
                )
            else:
                results.add_table(
                    "A training loop", scaling.training(work_of("quadruple"), 3 * seconds)
                )
    print(f"Wrote bench.md, bench.json and any plot in {out}")


def _generated(kind: Kind, scratch: Path, results: Results) -> str:
    images = kind == "image-text"
    folder = scratch / ("images" if images else "videos")
    if not folder.exists():
        what = "JPEGs of 500×375" if images else "H.264 videos of 340×256"
        results.say(
            f"No PATH was given, so these are generated {what}. Real footage decodes more slowly."
        )
        if images:
            synthetic.write_pictures(folder, 64, (375, 500))
        else:
            synthetic.write_scenes(folder, 8, 300, (256, 340))
    return str(folder)
