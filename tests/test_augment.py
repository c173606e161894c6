"""Each augmentation against torchvision v2."""

import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as F
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, v2

from dali_pipes import Augment, View, colour, presets
from dali_pipes.plan.looks import plan_looks, whole_frame
from dali_pipes.plan.random import Dice
from dali_pipes.synthetic import scene
from tests.pictures import render_rgb
from tests.reference import KERNEL

SHAPE = (90, 120)


@pytest.fixture(scope="module")
def clip():
    return torch.from_numpy(np.stack(list(scene(3, 4, SHAPE)))).permute(0, 3, 1, 2)


def looks_of(augment, count=1, size=(40, 56), shape=(*SHAPE, 1), views=presets.TWO_VIEWS[:1]):
    return plan_looks(
        augment, views, size, Dice(np.arange(count), 7), np.array([shape] * count, float)
    )


def coloured(clip, brightness=1, contrast=1, saturation=1, hue=0):
    look = whole_frame(*SHAPE)
    factors = np.array([[brightness], [contrast], [saturation], [hue]], float)
    look["colour"], look["from_mean"] = colour.jitter(*factors)
    return render_rgb(clip, look, SHAPE)


@pytest.mark.parametrize("mode", [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
@pytest.mark.parametrize("size", [(40, 56), (200, 130)])
def test_crop_resize_and_flip(clip, mode, size):
    for look in looks_of(Augment.only(area=(0.1, 1), flip=0.5), 8, size)[:, 0]:
        (top, bottom), (left, right) = look["limits"].tolist()
        expected = F.resized_crop(clip.double(), top, left, bottom - top, right - left, size, mode)
        expected = F.horizontal_flip(expected) if look["box"][1, 0] == right else expected
        found = render_rgb(clip, look, size, cubic=mode == InterpolationMode.BICUBIC)
        assert (found - expected.clamp(0, 255)).abs().max() < KERNEL


@pytest.mark.parametrize("shape", [(240, 320), (720, 405), (50, 600)])
def test_crops_are_drawn_as_torchvision_draws_them(shape):
    torch.manual_seed(0)
    crop, image = v2.RandomResizedCrop(8, (0.3, 1)), torch.empty(3, *shape)
    theirs = [crop.make_params([image]) for _ in range(1500)]
    limits = looks_of(Augment(), 1500, shape=(*shape, 1))["limits"][:, 0]
    corners, extents = limits[..., 0].T, np.diff(limits)[..., 0].T
    for name, ours in zip(("top", "left", "height", "width"), (*corners, *extents), strict=True):
        assert ks_2samp(ours, [each[name] for each in theirs], method="asymp").pvalue > 0.001


def test_wide_pixels_count_in_a_crop_s_aspect():
    limits = looks_of(Augment.only(area=0.2, aspect=1), 20, shape=(400, 300, 2))["limits"]
    height, width = np.diff(limits)[:, 0, :, 0].T
    assert np.allclose(2 * width / height, 1, atol=0.02)


@pytest.mark.parametrize("turned", [False, True])
def test_evaluation_crops_are_resize_then_crop(clip, turned):
    clip, recipe = clip.transpose(2, 3) if turned else clip, presets.evaluation(1, 3)
    looks = looks_of(recipe["augment"], 1, (50, 50), (*clip.shape[2:], 1), recipe["views"])[0]
    resized = F.resize(clip.double(), [50])
    first, last = resized[..., :50, :50], resized[..., -50:, -50:]
    for look, expected in zip(looks, (first, F.center_crop(resized, [50]), last), strict=True):
        assert (render_rgb(clip, look, (50, 50)) - expected).abs().max() < KERNEL


def test_kinetics_draws_the_short_side_from_256_to_320():
    box = looks_of(presets.kinetics()["augment"], 2000, (224, 224), (360, 640, 1))["box"][:, 0]
    short_sides = 224 * 360 / np.diff(box)[:, 0, 0]
    assert (short_sides.min().round(), short_sides.max().round()) == (256, 320)
    assert np.allclose(np.abs(np.diff(box))[:, 1], np.diff(box)[:, 0], rtol=0.005)


@pytest.mark.parametrize("sigma", [0.1, 0.4, 1.0, 2.0])
def test_blur(clip, sigma):
    look, kernel = looks_of(Augment.only(blur=1, sigma=sigma)), 2 * int(3 * sigma + 0.5) + 1
    resized, found = F.resize(clip.double(), [40, 56]), render_rgb(clip, look, (40, 56))
    assert (found - F.gaussian_blur(resized, [kernel] * 2, [sigma] * 2)).abs().max() < KERNEL
    assert (found - F.gaussian_blur(resized, [23, 23], [sigma] * 2)).abs().max() < 0.3


@pytest.mark.parametrize("factor", [0.6, 1.4])
def test_brightness_contrast_and_saturation(clip, factor):
    for name, tolerance in (("brightness", KERNEL), ("saturation", 0.02), ("contrast", 1.5)):
        expected = getattr(F, f"adjust_{name}")(clip.double() / 255, factor) * 255
        assert (coloured(clip, **{name: factor}) - expected).abs().max() < tolerance, name


def test_contrast_turns_about_a_dark_clip_s_own_grey(clip):
    expected = F.adjust_contrast((clip // 5).double() / 255, 0.6) * 255
    assert (coloured(clip // 5, contrast=0.6) - expected).abs().max() < 0.5


@pytest.mark.parametrize("hue", [-0.1, 0.04, 0.1])
def test_hue(clip, hue):
    def angle(rgb):
        red, green, blue = rgb.unbind(1)
        return torch.complex(2 * red - green - blue, 3**0.5 * (green - blue))

    clip = clip // 2 + 64
    found, expected = coloured(clip, hue=hue), F.adjust_hue(clip.double() / 255, hue) * 255
    vivid = angle(clip.double()).abs() > 20
    assert (angle(found) / angle(expected))[vivid].angle().rad2deg().abs().max() < 2.5
    assert (found - expected).abs().mean() < 10  # HSV keeps the largest channel; we keep their mean


def test_grey(clip):
    found = render_rgb(clip, looks_of(Augment.only(grey=1)), SHAPE)
    assert (found - F.rgb_to_grayscale(clip.double(), 3)).abs().max() < 0.03


def test_steps_come_as_often_as_asked_and_independently():
    looks = looks_of(Augment(), 4000, views=(View("a"), View("b")))
    steps = {
        0.5: looks["box"][..., 1, 0] > looks["box"][..., 1, 1],
        0.501: looks["sigma"] > 0,
        0.8: looks["from_mean"].any((2, 3)),
        0.2: (looks["colour"][:, :, 0] == looks["colour"][:, :, 1]).all(-1),
    }
    for chance, taken in steps.items():
        assert taken.mean() == pytest.approx(chance, abs=0.02)
    related = np.corrcoef(np.concatenate(list(steps.values()), 1).T)
    assert np.abs(related - np.eye(8)).max() < 0.06


@pytest.mark.parametrize("turn", list(itertools.product([False, True], repeat=3)))
def test_a_turned_video_gives_what_the_upright_one_does(clip, turn):
    stored = clip.flip([axis for axis, flipped in ((3, turn[1]), (2, turn[2])) if flipped])
    stored = stored.transpose(2, 3) if turn[0] else stored
    for look in looks_of(Augment(contrast=0), 4)[:, 0]:
        found, expected = render_rgb(stored, look, (40, 56), turn), render_rgb(clip, look, (40, 56))
        assert (found - expected).abs().max() < KERNEL
