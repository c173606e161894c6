"""The stored index: what it saves, and what it survives."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from dali_pipes import DataError, VideoPairLoader
from dali_pipes.index import build
from dali_pipes.synthetic import scene, write_video
from tests import reference

SMALL = {"frames": 4, "size": 48, "augment": None, "shuffle": False, "drop_last": False}


@pytest.fixture
def data(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "data")


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that are scanned from now on."""
    names, record_of = [], build.record_of

    def noting(key, location, *rest):
        names.append(os.path.basename(location.path))
        return record_of(key, location, *rest)

    monkeypatch.setattr(build, "record_of", noting)
    return names


def load(source, **settings):
    with VideoPairLoader(source, 10, **SMALL | settings) as loader:
        (batch,) = loader
    return loader, batch


def test_a_warm_start_from_a_list_touches_no_video(data, monkeypatch):
    listing = data / "list.txt"
    lines = [f"{path.relative_to(data)} 1" for path in data.glob("*/*")]
    listing.write_text("\n".join([*lines, "bounce/gone.mp4 0"]))
    touched = []
    with pytest.warns(UserWarning, match="missing"):
        load(listing)
        for name in ("open", "stat", "lstat", "access"):
            call = getattr(os, name)
            monkeypatch.setattr(
                os, name, lambda p, *a, call=call, **k: touched.append(p) or call(p, *a, **k)
            )
        assert len(VideoPairLoader(listing, 2).paths) == 10
    assert touched and not [each for each in touched if str(each).endswith(".mp4")]


def test_it_survives_a_copy_of_the_data(data, tmp_path, scanned):
    before = sorted(data.rglob("*"))
    _, expected = load(data, index=tmp_path / "index")
    assert len(scanned) == 10 and sorted(data.rglob("*")) == before
    copy = shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copyfile)
    assert torch.equal(load(copy, index=tmp_path / "index")[1].clips, expected.clips)
    assert len(scanned) == 10


@pytest.mark.parametrize("change", ["other video", "same size and date", "header alone"])
def test_only_a_changed_file_is_indexed_again(data, scanned, change):
    path, other = sorted(data.glob("*/*"))[3:5]
    if change == "same size and date":
        size = max(path.stat().st_size, other.stat().st_size) + 16
        pad = lambda old: old + (size - len(old)).to_bytes(4) + b"free".ljust(size - len(old) - 4)  # noqa: E731
        path.write_bytes(pad(path.read_bytes()))
    _, first = load(data)
    scanned.clear()
    if change == "other video":
        write_video(path, scene(20, 9, (64, 64)))
    elif change == "header alone":  # the display matrix now turns it upside down
        one, minus_one = (1 << 16).to_bytes(4), (-1 << 16).to_bytes(4, signed=True)
        path.write_bytes(
            path.read_bytes().replace(one + bytes(12) + one, minus_one + bytes(12) + minus_one)
        )
        path.write_bytes(
            path.read_bytes().replace(minus_one + bytes(12) + minus_one, one + bytes(12) + one, 1)
        )
    else:
        date = path.stat().st_mtime_ns
        path.write_bytes(pad(other.read_bytes()))
        os.utime(path, ns=(date, date))
    for _ in range(2):
        loader, batch = load(data)
        assert scanned == [path.name] and not batch.filler.any()
        if change == "header alone":
            assert (batch["anchor"][3] - first["anchor"][3].flip(2, 3)).abs().max() < 0.001
        else:
            assert reference.worst_view_error(loader, batch) < reference.PYAV_MEAN


def test_mended_and_new_files_are_noticed_at_the_start(data, scanned):
    path = sorted(data.glob("*/*"))[0]
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    with pytest.warns(UserWarning, match=path.name):
        assert list(load(data)[0].skipped) == [path]
    scanned.clear()
    path.write_bytes(whole)
    path.with_name("new.mp4").write_bytes(whole)
    assert len(VideoPairLoader(data, 2).paths) == 11
    assert sorted(scanned) == [path.name, "new.mp4"]


@pytest.mark.parametrize(
    ("damage", "most_scans"), [("blob", 1), ("rows", 10), ("cut", 10), ("empty", 10)]
)
def test_a_damaged_index_is_rebuilt(data, tmp_path, scanned, damage, most_scans):
    _, expected = load(data, index=tmp_path / "index")
    segment = max((tmp_path / "index" / "v1").iterdir(), key=os.path.getsize)
    content = bytearray(segment.read_bytes())
    content[{"blob": 900}.get(damage, -50)] ^= 1
    segment.write_bytes(content[: {"cut": len(content) // 2, "empty": 0}.get(damage)])
    scanned.clear()
    for _ in range(2):
        assert torch.equal(load(data, index=tmp_path / "index")[1].clips, expected.clips)
        assert 1 <= len(scanned) <= most_scans


def test_an_interrupted_build_resumes(data, scanned, monkeypatch):
    record_of = build.record_of

    def interrupted(*arguments):
        if len(scanned) == 6:
            raise KeyboardInterrupt
        return record_of(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build, "record_of", interrupted)
        load(data, threads=1)
    load(data)
    assert len(scanned) == len(set(scanned)) == 10


def test_processes_build_at_once(data, tmp_path, scanned):
    for number in range(200):  # enough for each to start workers of its own
        (data / f"link{number}.mp4").symlink_to(data / "bounce" / "000.mp4")
    command = [sys.executable, "-m", "dali_pipes", "index", data, "--index", tmp_path / "index"]
    builds = [
        subprocess.Popen([*command, *more], stdout=subprocess.PIPE, text=True)
        for more in ([], ["--share", "1/2"])
    ]
    whole, part = (each.communicate()[0] for each in builds)
    assert "210 usable videos of 210" in whole and "part 1 of 2" in part
    assert len(VideoPairLoader(data, 2, index=tmp_path / "index").paths) == 210 and not scanned


def test_many_small_additions_are_merged(data, tmp_path, scanned):
    for number in range(20):
        (data / f"link{number}.mp4").symlink_to(data / "bounce" / "000.mp4")
        loader = VideoPairLoader(data, 30, index=tmp_path / "index", **SMALL)
    assert len(scanned) == 30 and len(list((tmp_path / "index" / "v1").iterdir())) < 10
    assert not next(iter(loader)).filler.any() and len(scanned) == 30


def test_an_index_that_cannot_be_written_says_what_to_do(data, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match=r"cannot write the index in .*index="):
        load(data, index=tmp_path / "file" / "index")
