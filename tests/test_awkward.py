"""Every intact awkward video gives the frames that a player would show."""

import numpy as np
import pytest
import torch

from dali_pipes import VideoPairLoader, View
from dali_pipes.decode import packets
from tests.awkward import INTACT, path_of
from tests.awkward.frames import (
    COLOUR_TOLERANCE,
    PATCH_COLOURS,
    PATCH_ROW,
    cell_colours,
    colour_error,
    is_upright,
    read_frame_number,
)
from tests.awkward.reference import fetched, indexed, played, requests
from tests.awkward.writers import ffmpeg

PLAINLY = {"views": [View("clip")], "augment": None, "dtype": torch.uint8, "layout": "THWC"}
SMEARED = {"mid_gop_mpeg4.avi"}  # PyAV begins with pictures that lack their references
RAGGED = {"stops_in_mid_picture.ts"}  # and ends this one with half a picture


def clips_of(name, **settings):
    """Frame numbers and pixels of clips from all over a video, and the files by decoder."""
    views = [View("clip"), View("spread", speed="spread")]
    settings = PLAINLY | {"views": views, "frames": 6, "size": 64, "repeats": 2} | settings
    with VideoPairLoader([path_of(name)], 2, strides=3, threads=1, **settings) as loader:
        (batch,) = loader
        counts = loader.stats().files_by_decoder
    assert not batch.filler.any() and not loader.skipped
    return batch.frame_index.flatten().tolist(), batch.clips.flatten(0, 2).cpu().numpy(), counts


@pytest.mark.parametrize("name", INTACT)
def test_the_loader_gives_the_right_frame_upright_and_in_its_colours(name, device):
    case = INTACT[name]
    frames, pictures, _ = clips_of(name, device=device)
    assert [read_frame_number(each) for each in pictures] == [case.numbers[i] for i in frames]
    assert all(is_upright(each) for each in pictures)
    if case.hdr:  # tone mapping dims and softens colours, but keeps them what they are
        patches = cell_colours(pictures[0])[PATCH_ROW]
        assert np.abs(patches - PATCH_COLOURS).mean() < 15
    else:
        assert max(colour_error(each, grey=case.grey) for each in pictures) < COLOUR_TOLERANCE


@pytest.mark.parametrize("name", INTACT)
def test_random_access_equals_a_decode_from_start_to_end(name):
    case, path = INTACT[name], path_of(name)
    entry, count = indexed(path), len(case.numbers)
    assert (entry.frame_count, entry.stream.size) == (count, case.size)
    assert entry.stream.pixel_aspect == pytest.approx(float(case.pixel_aspect))
    assert [entry.time_of(each) for each in range(count)] == pytest.approx(case.seconds, abs=0.003)

    with open(path, "rb") as file:
        expected = played(file)
    expected = (
        expected[-count:] if name in SMEARED else expected[: count if name in RAGGED else None]
    )
    assert len(expected) == count
    for frames in requests(count, seed=0, draws=3):
        assert fetched(path, entry, frames) == [expected[each] for each in frames], frames

    if case.seeks:
        (run,) = packets.select(entry, np.array([count - 1]))
        assert run[0] > 0
    if case.thins:
        runs = packets.select(entry, np.arange(0, count, 4))
        assert sum(map(len, runs)) < 0.9 * count


@pytest.mark.parametrize("name", [name for name in INTACT if name.startswith("interlaced")])
def test_interlaced_frames_show_no_comb(name, device):
    def comb(picture):
        scenery = picture[len(picture) * 5 // 8 : -8].astype(float)
        return np.abs(scenery[1:-1] - (scenery[:-2] + scenery[2:]) / 2).mean()

    woven = played(str(path_of(name)), lambda frame: comb(frame.to_ndarray(format="rgb24")))
    _, pictures, _ = clips_of(name, size=INTACT[name].size, frames=2, device=device)
    assert max(map(comb, pictures)) < min(woven) / 5


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize(
    ("encoding", "height"),
    [
        ("ffv1 -pix_fmt yuv420p", 64),
        ("ffv1 -pix_fmt yuv444p", 63),
        ("ffv1 -pix_fmt yuv422p10le", 64),
        ("ffv1 -pix_fmt bgr0", 64),
        ("ffv1 -pix_fmt gray", 63),
        ("libx264 -qp 0 -flags +ildct -pix_fmt yuv420p", 64),
    ],
)
def test_an_interlaced_frame_is_its_first_field(encoding, height, order, tmp_path, device):
    """The fields are two ramps, far apart, so interpolating either one gives that ramp again."""
    path, ramps = tmp_path / "fields.mkv", "format=gray,geq=20+Y+130*(Y-2*floor(Y/2))"
    source = f"-f lavfi -i color=s=64x64:d=0.4 -vf scale=64:{height},{ramps},setfield={order}"
    ffmpeg(source, f"-c:v {encoding}", path)
    settings = {"frames": 4, "size": (height, 64), "device": device, **PLAINLY}
    with VideoPairLoader([path], 1, **settings) as loader:
        (batch,) = loader
    expected = 20 + torch.arange(height)[:, None, None] + 130 * (order == "bff")
    assert (batch.clips.cpu() - expected).abs().max() <= 2


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_the_brightest_hdr_colours_do_not_wrap_round(transfer, tmp_path, device):
    path, bluest = tmp_path / "bright.mkv", "format=yuv420p10le,geq=lum=1023:cb=1023:cr=512"
    tags = f"-colorspace bt2020nc -color_trc {transfer}"
    ffmpeg(f"-f lavfi -i color=s=64x64:d=0.4 -vf {bluest}", f"-c:v ffv1 {tags}", path)
    with VideoPairLoader([path], 1, frames=4, size=8, device=device, **PLAINLY) as loader:
        (batch,) = loader
    assert batch.clips[..., 2].min() > 240


@pytest.mark.parametrize("size", [(2, 2), (1, 1), (3, 5), (2, 64)])
def test_tiny_frames_keep_their_colour(size, tmp_path, device):
    path = tmp_path / "tiny.mkv"
    source = f"-f lavfi -i color=0x4080c0:d=0.4,scale={size[1]}:{size[0]}"
    ffmpeg(source, "-c:v ffv1 -pix_fmt yuv420p", path)
    with VideoPairLoader([path], 1, frames=4, size=8, device=device, **PLAINLY) as loader:
        (batch,) = loader
    assert (batch.clips.cpu().int() - torch.tensor([0x40, 0x80, 0xC0])).abs().max() <= 3
