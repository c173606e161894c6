"""Thinned packets, the MP4s that DALI gets, and the DALI graph itself."""

import gc
import io
import shutil
import warnings
from functools import cache

import av
import numpy as np
import pytest
import torch

from dali_pipes import VideoPairLoader
from dali_pipes.decode import dali, packets
from dali_pipes.decode.thin import thin_mp4
from dali_pipes.index.entry import DISPOSABLE
from dali_pipes.loaders import routing
from dali_pipes.media import Location, MediaFile
from tests.awkward import INTACT, path_of
from tests.awkward.frames import COLOUR_TOLERANCE, colour_error, is_upright, read_frame_number
from tests.awkward.reference import digest, fetched, indexed, played, requests
from tests.test_awkward import clips_of

DECODERS_AGREE = 2.0
"""Mean levels of 255 between DALI's batch and FFmpeg's, for any frame."""

THINNED = [
    "h264_moov_last.mp4",
    "h264_baseline.mp4",
    "h264_slices.mp4",
    "h264_intra_refresh.mp4",
    "h264_open_gop_no_pyramid.mp4",
    "h264.mkv",
    "h264.avi",
    "h264_baseline.avi",
    "h264.flv",
    "annex_b.h264",
    "no_sync_table.mp4",
    "decoding_order_times.mp4",
    "variable_rate.mp4",
    "cut_edit_list.mp4",
    "cut_both_ends.mp4",
    "size_262x198.mp4",
    "size_262x198.avi",
    "size_262x198_cqm.mkv",
    "one_frame.mp4",
    "hevc_closed_gop.mp4",
    "hevc_open_gop.mp4",
    "hevc_open_gop.mkv",
    "hevc_radl.mp4",
    "hevc_temporal_layers.mp4",
    "annex_b.hevc",
    "size_262x198_hevc.mp4",
    "vp9_alt_ref.webm",
]
REFUSED = {
    "h264_open_gop.mp4": "open groups",
    "cut_open_gop.mp4": "no picture",
    "cut_open_gop_hevc.mp4": "no picture",
    "mid_gop_h264.mkv": "no picture",
    "interlaced_h264.mp4": "interlaced",
    "cropped_top_left.mp4": "cropped",
    "cropped_by_container.mp4": "crops",
    "h264.ts": "splits",
    "size_changes.ts": "change",
    "h264_10_bit.mp4": "8-bit",
    "h264_444.mp4": "4:2:0",
    "hdr_pq.mp4": "dynamic range",
    "bt709.mp4": "BT.601",
    "mpeg4.avi": "codec",
}
VP9_FOR_DALI = [
    "vp9_alt_ref.webm",
    "vp9.mp4",
    "really_webm.mp4",
    "no_sync_table_vp9.mp4",
    "variable_rate.webm",
    "rotated_vp9.mp4",
    "size_262x198.webm",
    "full_range.webm",
    "alpha.webm",
    "bt709.webm",
    "bt709_in_container.webm",
]
VP9_FOR_FFMPEG = [
    "size_changes.webm",
    "colour_changes.webm",
    "size_263x199.webm",
    "vp9_444.webm",
    "mid_gop_vp9.webm",
]


@cache
def entry_of(name):
    return indexed(path_of(name))


def thinned(path, entry, frames):
    with MediaFile(Location(str(path))) as file:
        return thin_mp4(file, entry, np.asarray(frames))


def check_thinned(path, entry, expected, draws):
    """FFmpeg stands in for the GPU, and gets the very bytes that DALI would."""
    height, width = entry.stream.format.height, entry.stream.format.width
    padding = 16 if entry.stream.codec == "h264" else 1
    coded = (-(-height // padding) * padding, -(-width // padding) * padding)
    for frames in requests(entry.frame_count, seed=1, draws=draws):
        mp4, places = thinned(path, entry, frames)
        with av.open(io.BytesIO(mp4)) as container:
            video = container.streams.video[0]
            video.codec_context.options = {"err_detect": "explode+crccheck"}
            assert (video.codec_context.height, video.codec_context.width) == coded
            stored = list(container.demux(video))
            assert stored[0].is_keyframe and not any(each.is_discard for each in stored)
            pictures = [frame for each in stored for frame in each.decode()]
        assert [each.time * 25 for each in pictures] == pytest.approx(range(len(stored) - 1))
        assert {(each.height, each.width) for each in pictures} == {coded}
        found = [digest(pictures[place], height, width) for place in places]
        assert found == [expected[each] for each in frames]


@pytest.mark.parametrize("name", THINNED)
def test_a_thinned_mp4_is_a_plain_stream_of_the_right_pictures(name):
    assert not dali.obstacle(entry_of(name), gpu=True, any_colour=False)
    check_thinned(path_of(name), entry_of(name), played(str(path_of(name))), draws=3)


@pytest.mark.parametrize("name", REFUSED)
def test_streams_that_cannot_be_thinned_safely_are_kept_from_dali(name):
    assert REFUSED[name] in dali.obstacle(entry_of(name), gpu=True, any_colour=False)


def test_a_thinned_mp4_holds_only_what_is_needed():
    name = "h264_moov_last.mp4"
    mp4, _ = thinned(path_of(name), entry_of(name), [4, 76])
    assert len(played(io.BytesIO(mp4))) == 4  # two keyframes, and the P-frame after each


def test_every_real_clip_is_exact_at_random_access(samples):
    paths = [each for each in (samples / "videos").rglob("*") if each.suffix in (".avi", ".mp4")]
    assert paths
    for path in paths:
        entry, expected = indexed(path), played(str(path))
        assert (entry.frame_count, entry.access) == (len(expected), "direct"), path
        for frames in requests(entry.frame_count, seed=2, draws=1):
            assert fetched(path, entry, frames) == [expected[each] for each in frames], path
        if entry.stream.reorder_depth and entry.stream.codec == "mpeg4":
            assert (entry.packets["flags"] & DISPOSABLE).any(), path
        if entry.stream.codec == "h264":
            assert not dali.obstacle(entry, gpu=True, any_colour=True), path
            check_thinned(path, entry, expected, draws=0)


def test_packed_b_frames_are_left_out_when_unwanted():
    entry = entry_of("xvid_packed_b_frames.avi")
    kinds = played(str(path_of("xvid_packed_b_frames.avi")), lambda frame: frame.pict_type)
    b_frames = entry.shown[np.array(kinds) == av.video.frame.PictureType.B]
    others = np.flatnonzero(np.array(kinds) != av.video.frame.PictureType.B)
    assert len(b_frames) > 40
    assert not np.isin(np.concatenate(packets.select(entry, others)), b_frames).any()


@pytest.mark.parametrize("name", VP9_FOR_DALI)
def test_dali_gives_the_batch_that_ffmpeg_gives(name, device):
    with warnings.catch_warnings(action="error"):
        frames, pictures, counts = clips_of(name, decoder="dali", device=device)
    assert set(counts) == {"dali"}
    same_frames, expected, _ = clips_of(name, decoder="ffmpeg", device=device)
    assert frames == same_frames
    assert [read_frame_number(each) for each in pictures] == frames
    assert all(is_upright(each) for each in pictures)
    # DALI converts as BT.601 and clips, so the saturated patches of BT.709 cannot be restored.
    bt709 = "709" in name
    patches = slice(3 * bt709, None)
    assert max(colour_error(each, patches=patches) for each in pictures) < COLOUR_TOLERANCE
    assert np.abs(pictures - expected.astype(int)).mean((1, 2, 3)).max() < DECODERS_AGREE + bt709


@pytest.mark.parametrize("name", VP9_FOR_FFMPEG)
def test_what_dali_cannot_do_goes_to_ffmpeg_and_is_counted(name, device):
    with pytest.warns(UserWarning, match="FFmpeg decodes") as caught:
        frames, pictures, counts = clips_of(name, decoder="dali", device=device)
    assert len(caught) == 1 and set(counts) == {"ffmpeg"}
    assert [read_frame_number(each) for each in pictures] == [
        INTACT[name].numbers[each] for each in frames
    ]


def job(name, frames):
    entry, frames = entry_of(name), np.array(frames)
    return dali.Thinned(*thinned(path_of(name), entry, frames), frames, entry.stream)


def test_outputs_outlive_later_runs_and_the_pipeline(device):
    def numbers(pictures):
        video = pictures.owner[0].as_cpu() if pictures.on_gpu else pictures.owner[0]
        assert pictures.planes[0, 0, 0] == pictures.owner[0].data_ptr()
        return [read_frame_number(each) for each in np.array(video)]

    decoder = dali.DaliDecoder(torch.device(device, 0 if device == "cuda" else None))
    wanted = [[start, start + 3] for start in range(0, 90, 15)]
    kept = [decoder.decode([job("vp9_alt_ref.webm", frames)])[0] for frames in wanted]
    del decoder
    gc.collect()
    assert [numbers(each) for each in kept] == wanted


@pytest.fixture
def mixed(tmp_path):
    """Two kinds of stream, three files of each."""
    for number in range(6):
        name = "vp9_alt_ref.webm" if number < 3 else "size_262x198.webm"
        shutil.copyfile(path_of(name), tmp_path / f"{number}.webm")
    return tmp_path


def one_batch(folder, **settings):
    settings |= {"frames": 4, "size": 64, "augment": None, "shuffle": False, "prefetch": 1}
    with VideoPairLoader(folder, 6, dtype=torch.uint8, threads=1, **settings) as loader:
        (batch,) = loader
        return batch, loader.stats().files_by_decoder


def distance(batch, other):
    return (batch.clips.float() - other.clips.float()).abs().mean((2, 4, 5)).max()


def test_noisy_views_and_mixed_sizes_agree_too(mixed, device):
    found, counts = one_batch(mixed, decoder="dali", device=device)
    assert set(counts) == {"dali"}
    assert distance(found, one_batch(mixed, decoder="ffmpeg", device=device)[0]) < DECODERS_AGREE


def test_a_sample_that_dali_refuses_takes_no_other_with_it(mixed, device, monkeypatch):
    (mixed / "1.webm").unlink()
    shutil.copyfile(path_of("variable_rate.webm"), mixed / "1.webm")

    def spoiling(file, entry, frames):
        mp4, places = thin_mp4(file, entry, frames)
        return (mp4[:40] if len(entry.times) else mp4), places

    monkeypatch.setattr(routing, "thin_mp4", spoiling)
    with pytest.warns(UserWarning, match="1.webm.*DALI failed"):
        found, counts = one_batch(mixed, decoder="dali", device=device)
    assert counts["dali"] >= 5 * counts["ffmpeg"] - 5 and counts["dali"] >= 5
    assert not found.filler.any()
    assert distance(found, one_batch(mixed, decoder="ffmpeg", device=device)[0]) < DECODERS_AGREE


@pytest.mark.parametrize("fault", ["colours", "frames"])
def test_a_kind_on_which_the_decoders_disagree_goes_to_ffmpeg(fault, mixed, device, monkeypatch):
    decode = dali.DaliDecoder.decode

    def faulty(self, videos):
        found = decode(self, videos)
        for each in found:
            if each.stream.format.width == 262:
                swapped = (
                    each.planes[..., ::-1] if fault == "colours" else np.roll(each.planes, 1, 0)
                )
                each.planes[:] = swapped.copy()
        return found

    monkeypatch.setattr(dali.DaliDecoder, "decode", faulty)
    with pytest.warns(UserWarning, match="3.webm.*differ") as caught:
        found, counts = one_batch(mixed, decoder="dali", device=device)
    assert len(caught) == 1 and min(counts["dali"], counts["ffmpeg"]) >= 3
    assert distance(found, one_batch(mixed, decoder="ffmpeg", device=device)[0]) < DECODERS_AGREE
