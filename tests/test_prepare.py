"""`prepare`: the same videos, labels and captions, in files that are quicker to read."""

import os
import shutil
import subprocess
import tarfile

import av
import numpy as np
import pytest
import torch

from dali_pipes import DataError, Record, VideoPairLoader, VideoTextLoader
from dali_pipes.index import build
from dali_pipes.prepare import prepare
from dali_pipes.prepare.encode import prepared_size
from dali_pipes.synthetic import scene, write_video
from tests.pictures import stream_of
from tests.test_cli import run

PLAIN = {"frames": 4, "size": 64, "augment": None, "shuffle": False, "drop_last": False}


def psnr(first, second):
    return -10 * ((first.clips - second.clips) * 0.225).square().flatten(1).mean(1).log10()


def everything(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


@pytest.mark.parametrize("codec", ["h264", "mpeg4"])
def test_class_folders(scenes, tmp_path, monkeypatch, codec):
    before, original = everything(scenes), VideoPairLoader(scenes, 10, single_shot=True, **PLAIN)
    code, text = run(
        "prepare",
        scenes,
        tmp_path / "made",
        "--codec",
        codec,
        "--quality",
        {"h264": 19, "mpeg4": 3}[codec],
    )
    assert code == 0 and "10 videos made" in text and "PSNR at 112×112" in text
    assert everything(scenes) == before

    moved = shutil.copytree(tmp_path / "made", tmp_path / "moved", copy_function=shutil.copyfile)
    monkeypatch.setattr(build, "record_of", None)  # the index came along, with its deep scan
    prepared = VideoPairLoader(moved, 10, single_shot=True, **PLAIN)
    (found,), (expected,) = prepared, original
    assert prepared.classes == original.classes and torch.equal(found.label, expected.label)
    assert torch.equal(found.frame_index, expected.frame_index) and psnr(found, expected).min() > 34
    with av.open(prepared.paths[0]) as container:
        keys = [packet.is_keyframe for packet in container.demux() if packet.size]
    assert len(keys) == 100 and np.diff(np.flatnonzero(keys)).max() <= 32


def test_turned_stretched_deep_and_uneven_videos(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    write_video(tmp_path / "base.mp4", scene(1, 30, (150, 200)), crf=10)
    for name, options in {
        "turned.mov": "-c copy -metadata:s:v rotate=90",
        "turned.mp4": "-c copy -metadata:s:v rotate=270",
        "wide.mkv": "-vf setsar=3/2 -crf 10",
        "deep.mp4": "-vf scale=out_color_matrix=bt709:out_range=pc -colorspace bt709 "
        "-color_range pc -pix_fmt yuv444p10le -crf 10",
        "uneven.mkv": "-vf settb=1/1000,setpts=N*20+N*N -fps_mode passthrough "
        "-enc_time_base 1/1000 -crf 10",
        "one.mp4": "-frames:v 1 -crf 10",
    }.items():
        subprocess.run(
            ["ffmpeg", "-v", "error", "-i", tmp_path / "base.mp4", *options.split(), source / name],
            check=True,
        )
    summary = prepare(source, tmp_path / "made", quality=10)
    assert len(summary.psnr) == 6 and min(summary.psnr) > 35
    loaders = [VideoPairLoader(each, 6, fps=20, **PLAIN) for each in (source, tmp_path / "made")]
    (expected,), (found,) = loaders
    assert torch.equal(found.frame_index, expected.frame_index) and psnr(found, expected).min() > 36
    for path, shape in zip(loaders[1].paths, (4 / 3, 4 / 3, 3 / 4, 3 / 4, 4 / 3, 2), strict=True):
        with av.open(path) as container:
            stream, frame = container.streams.video[0], next(container.decode())
            assert frame.width % 16 == frame.height % 16 == frame.rotation == 0
            assert (frame.format.name, frame.colorspace) == ("yuv420p", 6)
            assert frame.width * stream.sample_aspect_ratio / frame.height == pytest.approx(
                shape, 0.005
            )


def test_sizes_are_never_enlarged():
    random = np.random.default_rng(0)
    for height, width in random.integers(16, 3000, (300, 2)).tolist():
        found_height, found_width, aspect = prepared_size(stream_of(height, width), 256)
        assert found_height <= height and found_width <= width
        assert min(found_height, found_width) == min(height, width, 256) // 16 * 16
        assert found_width * aspect / found_height == pytest.approx(width / height, 0.005)
    assert prepared_size(stream_of(720, 1280), 256)[:2] == (256, 448)


def test_captions_spans_labels_and_broken_files(scenes, tmp_path):
    data = shutil.copytree(scenes / "bounce", tmp_path / "data")
    (data / "broken.avi").write_text("<html>")
    records = [
        Record(data / "000.mp4", [3, 7], ['=a "quoted"\nline', "二"], 1, 2),
        Record(data / "broken.avi", [1], "lost"),
        Record(data / "000.mp4", [], "12", 2.5),
        Record(data / "002.mp4", [5], "last"),
    ]
    assert list(prepare(records, tmp_path / "made").skipped) == [str(data / "broken.avi")]
    with pytest.warns(UserWarning, match="broken"):
        original, prepared = (
            VideoTextLoader(each, 4, captions="each", **PLAIN)
            for each in (records, tmp_path / "made")
        )
    (expected,), (found,) = original, prepared
    assert found.caption == expected.caption
    for name in ("label", "pair", "frame_index"):
        assert torch.equal(getattr(found, name), getattr(expected, name))


def test_tars(scenes, tmp_path):
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards" / "0.tar", "w") as tar:
        for path in sorted(scenes.glob("orbit/*"))[:2]:
            tar.add(path, path.name)
    prepare(tmp_path / "shards", tmp_path / "made", quality=23)
    assert VideoPairLoader(tmp_path / "made", 2).paths == [
        tmp_path / "made" / "0" / f"00{n}.mp4" for n in (1, 3)
    ]


def test_shares_and_resuming(scenes, tmp_path, monkeypatch):
    data, made = shutil.copytree(scenes / "bounce", tmp_path / "data"), tmp_path / "made"
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert "Part 1 of 2: 2 videos made" in run("prepare", data, made)[1]
    shutil.rmtree(made / ".dali-pipes-index")  # as if it had been killed
    summary = prepare(data, made)
    assert (summary.kept, len(summary.psnr)) == (2, 3)
    write_video(data / "000.mp4", scene(9, 7, (32, 32)))
    os.utime(data / "000.mp4", (1e9, 1e9))
    assert prepare(data, made).kept == 4
    assert next(iter(VideoPairLoader(made, 5, **PLAIN))).frame_index[0].max() == 6
    with pytest.raises(DataError, match="prepared with short_side 256, not 64"):
        prepare(data, made, short_side=64)


def test_it_never_writes_over_anything(scenes, tmp_path):
    (tmp_path / "link").symlink_to(scenes)
    for destination in (scenes, scenes / "made", scenes.parent, tmp_path / "link" / "made"):
        with pytest.raises(DataError, match="overlaps the source"):
            prepare(scenes, destination)
    with pytest.raises(DataError, match="holds other files"):
        prepare(scenes, tmp_path)
