"""Broken videos, passing I/O errors, and files that try to open something else."""

import errno
import os
import shutil
import socket
import warnings

import av
import numpy as np
import pytest
import torch

from dali_pipes import VideoPairLoader, media
from dali_pipes.errors import BrokenFile, DataError
from dali_pipes.index.deep import deep_scan
from dali_pipes.media import Location, MediaFile
from tests.awkward import BROKEN, fuzz, path_of
from tests.awkward.frames import read_frame_number
from tests.awkward.reference import fetched, indexed, played
from tests.awkward.writers import ffmpeg

PLAIN = "h264_moov_first.mp4"
SMALL = {"frames": 4, "size": 64, "augment": None, "dtype": torch.uint8, "layout": "THWC"}
WHOLE = SMALL | {"frames": 24, "strides": (3, 4)}  # every clip needs most of the video


def copies(folder, count, name=PLAIN):
    return [shutil.copyfile(path_of(name), folder / f"{number}.mp4") for number in range(count)]


def garble(path, packets, spared=None):
    """Fill packets with noise after `spared` bytes, or half. The file keeps its size and date."""
    entry, before = indexed(path), os.stat(path)
    data = bytearray(path.read_bytes())
    for offset, size in entry.packets[["offset", "size"]][packets].tolist():
        kept = spared or size // 2
        data[offset + kept : offset + size] = np.random.default_rng(offset).bytes(size - kept)
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return entry


def assert_true_frames(batch):
    anchors = batch["anchor"].flatten(0, 1).cpu().numpy()
    assert [read_frame_number(each) for each in anchors] == batch.frame_index[
        :, 0
    ].flatten().tolist()


def test_broken_videos_are_skipped_with_reasons_and_one_warning(tmp_path, device):
    good = copies(tmp_path, 2)
    with pytest.warns(UserWarning, match="7 of 9 files") as caught:
        paths = [*good, *map(path_of, BROKEN)]
        with VideoPairLoader(paths, 2, max_bad=0.8, device=device, **SMALL) as loader:
            for _ in range(2):
                assert_true_frames(*loader)
    assert len(caught) == 1 and loader.paths == good
    reasons = {path.name: reason.partition(":")[0] for path, reason in loader.skipped.items()}
    assert reasons == {
        "broken_truncated_moov_first.mp4": "truncated or damaged",
        "broken_truncated_moov_last.mp4": "not a video, or its header is missing or damaged",
        "broken_truncated.mkv": "truncated or damaged",
        "broken_damaged_middle.mp4": "damaged",
        "broken_empty.mp4": "the file is empty",
        "broken_error_page.mp4": "not a video, or its header is missing or damaged",
        "broken_audio_only.mp4": "no video stream",
    }


def test_too_many_bad_files_are_an_error_that_lists_the_causes(tmp_path):
    paths = [*copies(tmp_path, 2), *map(path_of, BROKEN)]
    with pytest.raises(DataError, match=r"(?s)7 of 9.*max_bad=0.1.*no video stream"):
        VideoPairLoader(paths, 2, **SMALL)
    with pytest.warns(UserWarning, match="5 of 7"):  # a handful is never too many
        VideoPairLoader(paths[:7], 2, max_bad=0, **SMALL)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("mishap", ["garbled", "garbled later", "truncated later", "deleted later"])
def test_damage_met_in_mid_epoch_gives_filler(mishap, batch_size, tmp_path, device):
    paths = copies(tmp_path, 4)
    spoil = {
        "garbled": lambda path: garble(path, [24, 25, 48, 49]),
        "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
        "deleted": os.unlink,
    }[mishap.split()[0]]
    if "later" not in mishap:
        spoil(paths[1])
    with VideoPairLoader(paths, batch_size, device=device, **WHOLE) as loader:
        assert not loader.skipped
        if "later" in mishap:
            spoil(paths[1])
        with pytest.warns(UserWarning, match="1 of 4 files") as caught:
            epochs = [list(loader), list(loader)]
    assert len(caught) == 1 and list(loader.skipped) == [paths[1]] and loader.paths == paths
    for batches in epochs:
        assert [len(each) for each in batches] == [batch_size] * (4 // batch_size)
        real = torch.cat([each.video[~each.filler] for each in batches])
        assert sorted(real.tolist()) == [0, 2, 3]
        for batch in batches:
            assert_true_frames(batch)
            noisy = batch.noise_weight > 0
            assert (batch.video != 1).all() and noisy.any(1).all()
            assert (batch.donor_video != 1).all()
            assert (batch.donor_video != batch.video[:, None]).all()


@pytest.mark.parametrize("name", [PLAIN, "hevc_open_gop.mp4"])
def test_the_deep_scan_marks_every_frame_that_refers_to_damage(name, tmp_path):
    (path,) = copies(tmp_path, 1, name)
    key = int(indexed(path).keys[1])
    garble(path, [key + 4, key + 5], spared=7)  # HEVC notices little past its headers
    with MediaFile(Location(str(path))) as file:
        entry = deep_scan(file, indexed(path))
    start, end = entry.damaged
    assert 0 < start < end < entry.frame_count and end - start < 32 and not len(entry.cuts)
    whole, expected = np.r_[:start, end : entry.frame_count], played(str(path_of(name)))
    assert fetched(path, entry, whole) == [expected[each] for each in whole]


def test_deeply_scanned_videos_are_used_around_their_damage(tmp_path, device):
    paths = copies(tmp_path, 3)
    garble(paths[1], [24, 25])
    garble(paths[2], [1, 24, 25, 48, 49, 72, 73, 2, 3, 4, 5])
    with pytest.warns(UserWarning, match="1 of 3"):
        loader = VideoPairLoader(paths, 8, repeats=4, single_shot=True, device=device, **SMALL)
    with loader:
        (batch,) = loader
    assert list(loader.skipped) == [paths[2]] and not batch.filler.any()
    assert_true_frames(batch)


@pytest.fixture
def failing_reads(monkeypatch):
    """Set `.fail` to a function of the read's number."""

    class Reads:
        count, pread = 0, os.pread
        fail = staticmethod(lambda number: False)

    def pread(*arguments):
        Reads.count += 1
        if Reads.fail(Reads.count):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return Reads.pread(*arguments)

    monkeypatch.setattr(os, "pread", pread)
    monkeypatch.setattr(media, "RETRY_SECONDS", (0, 0, 0))
    return Reads


@pytest.mark.parametrize("name", [PLAIN, "h264.ts", "xvid_packed_b_frames.avi"])
def test_a_passing_io_error_changes_nothing(name, tmp_path, failing_reads):
    paths = copies(tmp_path, 2, name)

    def load(index):
        failing_reads.count = 0
        with VideoPairLoader(paths, 2, index=tmp_path / index, threads=1, **SMALL) as loader:
            indexing = failing_reads.count
            (batch,) = loader
        assert not loader.skipped and not batch.filler.any()
        return batch.clips, indexing

    expected, reads = load("clean")
    for failure in (1, 2, 5, reads // 2 - 3, reads // 2, reads + 1, reads + 2):
        failing_reads.fail = lambda number, failure=failure: number == failure
        with warnings.catch_warnings(action="error"):
            assert torch.equal(load(f"index-{failure}")[0], expected)


def test_a_lasting_io_error_is_not_remembered(tmp_path, failing_reads):
    paths = copies(tmp_path, 3)
    failing_reads.fail = lambda number: number <= 4
    with pytest.warns(UserWarning, match="unreadable: Input/output error"):
        assert len(VideoPairLoader(paths, 2, threads=1, **SMALL).paths) == 2
    assert VideoPairLoader(paths, 2, **SMALL).paths == paths


def test_an_io_error_in_mid_epoch_is_not_held_against_the_file(tmp_path, failing_reads):
    paths = copies(tmp_path, 4)
    with VideoPairLoader(paths, 4, threads=1, prefetch=1, **SMALL) as loader:
        failing_reads.count, failing_reads.fail = 0, lambda number: number <= 4
        with pytest.warns(UserWarning, match="unreadable"):
            (batch,) = loader
        assert batch.filler.sum() == 1
        (batch,) = loader
        assert not batch.filler.any()
    assert VideoPairLoader(paths, 2, **SMALL).paths == paths


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("wide.mkv", "8200x16", "-c:v ffv1"),
        ("tall.h264", "16x8208", "-preset ultrafast"),
        ("claims.png", "16x16", ""),
    ],
)
def test_frames_past_the_limit_are_refused(name, size, options, tmp_path):
    path = tmp_path / name
    ffmpeg(f"-f lavfi -i color=size={size} -frames:v 1 {options}", path)
    if name == "claims.png":  # its header asks for 3.6 gigapixels
        data = path.read_bytes()
        path.write_bytes(data[:16] + (60_000).to_bytes(4) * 2 + data[24:])
    with pytest.raises(BrokenFile, match=r"too large: \d+×\d+ pixels; the limit is 8192"):
        indexed(path)


PLAYLISTS = {
    "concat": "ffconcat version 1.0\nfile '{}'\n",
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n",
    "hls of playlists": "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{}\n",
    "dash": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static"><Period>'
    '<AdaptationSet mimeType="video/mp4"><Representation id="1"><BaseURL>{}</BaseURL>'
    "</Representation></AdaptationSet></Period></MPD>",
}


@pytest.mark.parametrize("suffix", [".mp4", ".m3u8"])
@pytest.mark.parametrize("kind", PLAYLISTS)
def test_a_playlist_opens_nothing_else(kind, suffix, tmp_path, monkeypatch):
    other = shutil.copyfile(path_of("h264.ts"), tmp_path / "other.ts")
    path = tmp_path / f"list{suffix}"
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in (other.name, other, f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"):
            path.write_text(PLAYLISTS[kind].format(target))
            if target == other.name and (kind, suffix) in (("concat", ".mp4"), ("hls", ".m3u8")):
                assert len(played(str(path))) == 96  # left to itself, FFmpeg follows it
            with pytest.raises(BrokenFile, match="not a video"):
                indexed(path)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_named_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    with pytest.raises(BrokenFile, match="not a regular file"):
        indexed(tmp_path / "pipe.mp4")


def test_the_programs_own_log_settings_are_put_back():
    before = av.logging.get_level(), av.logging.get_skip_repeated()
    indexed(path_of(PLAIN))
    assert (av.logging.get_level(), av.logging.get_skip_repeated()) == before


def test_random_damage_causes_no_crash_and_no_hang():
    results = list(fuzz.run(range(64), [path_of(name) for name in fuzz.SOURCES]))
    assert [each for each in results if each[3] in fuzz.FAULTS] == []
    assert {"skipped", "right", "damage avoided"} <= {each[3] for each in results}
