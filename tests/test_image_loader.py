"""`ImageTextLoader` against Pillow."""

import io
import tarfile
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

from dali_pipes import Augment, ImageTextLoader, Record, TileNoise, View, presets
from dali_pipes.synthetic import scene, write_pictures
from tests import reference

SIZE = (60, 84)
PLAIN = {"augment": None, "mean": 0, "std": 1 / 255, "drop_last": False, "shuffle": False}
DECODER_MEAN = {"cpu": 0.01, "cuda": 1.0}  # nvJPEG's arithmetic is not libjpeg's


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def shown(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":  # as `Image.show` does
        image = image.point(lambda value: value / 256).convert("L")
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return sorted(write_pictures(tmp_path_factory.mktemp("photos"), 20, (120, 168)).iterdir())


def test_every_kind_comes_out_as_pillow_shows_it(tmp_path, device):
    rgb = Image.fromarray(next(scene(1, 1, (121, 167))))
    alpha = rgb.convert("RGBA")
    alpha.putalpha(rgb.convert("L"))
    deep = Image.fromarray(np.asarray(rgb)[..., 0].astype(np.uint16) * 257)
    kinds = {
        "plain.jpg": (rgb, {}),
        "444.JPEG": (rgb, {"subsampling": 0}),
        "cmyk.jpg": (rgb.convert("CMYK"), {}),
        "grey.jpg": (rgb.convert("L"), {}),
        "progressive.jpg": (rgb, {"progressive": True}),
        **{f"turned{n}.jpg": (rgb, {"exif": exif(n)}) for n in range(10)},
        "alpha.png": (alpha, {}),
        "grey_alpha.png": (alpha.convert("LA"), {}),
        "palette.png": (rgb.convert("P"), {"transparency": 3}),
        "bits.png": (rgb.convert("1"), {}),
        "deep.png": (deep, {}),
        "turned.png": (rgb, {"exif": exif(6)}),
        "lossy.webp": (rgb, {}),
        "alpha.webp": (alpha, {"lossless": True}),
        "turned.webp": (rgb, {"exif": exif(8)}),
        "moving.webp": (rgb, {"save_all": True, "append_images": [rgb.rotate(90)]}),
        "really_gif.jpg": (rgb, {"format": "GIF"}),
        "really_png.jpg": (rgb, {"format": "PNG"}),
        "deep.tiff": (deep, {}),
        "turned.tiff": (rgb, {"exif": exif(6)}),
        "old.bmp": (rgb, {}),
        "dot.png": (rgb.resize((1, 1)), {}),
    }
    for name, (image, options) in kinds.items():
        image.save(tmp_path / name, **options)
    loader = ImageTextLoader(
        sorted(tmp_path.iterdir()), 64, captions=None, size=SIZE, device=device, **PLAIN
    )
    (batch,) = loader
    assert len(batch) == len(kinds) and not loader.skipped
    errors = {
        path.name: float((found.cpu() - reference.resize(shown(path)[None], SIZE)).abs().mean())
        for path, found in zip(loader.paths, batch["image"], strict=True)
    }
    assert not {name: error for name, error in errors.items() if error > DECODER_MEAN[device]}


def test_the_clip_preset_is_open_clip_s_evaluation_transform(photos, device):
    settings = presets.clip(train=False)
    (batch,) = ImageTextLoader(photos, 20, captions=None, size=64, device=device, **settings)
    steps = v2.Resize(64, v2.InterpolationMode.BICUBIC), v2.CenterCrop(64), v2.PILToTensor()
    expected = torch.stack([v2.Compose(steps)(Image.open(path)) for path in photos])
    found = reference.levels(
        batch["image"], *torch.tensor([settings["mean"], settings["std"]])[..., None, None]
    )
    assert (found - expected).abs().mean() < 0.3 + DECODER_MEAN[device]  # Pillow rounds twice


def test_views_noise_and_channels_last(photos, device):
    views = [View("plain"), View("noisy", noise=TileNoise(2))]
    loader = ImageTextLoader(
        photos, 20, captions=None, views=views, size=SIZE, layout="HWC", device=device, **PLAIN
    )
    batch = next(iter(loader)).to("cpu")
    assert batch.images.shape == (20, 2, *SIZE, 3) and batch.images.is_contiguous()
    for row, (plain, noisy) in enumerate(batch.images.double()):
        tiles = reference.tiled(shown(photos[batch.donor_video[row, 1]]), SIZE, (2, 2))
        expected = plain.lerp(tiles.permute(1, 2, 0), float(batch.noise_weight[row, 1]))
        assert (noisy - expected).abs().mean() < DECODER_MEAN[device]


def test_rotation(photos, device):
    views = [View("a"), View("b")]
    loader = ImageTextLoader(
        photos[:4],
        4,
        captions=None,
        views=views,
        rotate=30,
        size=(120, 168),
        device=device,
        **PLAIN,
    )
    angles, found = torch.arange(-30, 31), []
    for path, turned in zip(photos, next(iter(loader)).images.cpu(), strict=False):
        tried = torch.stack(
            [
                v2.functional.rotate(shown(path).float(), float(a), v2.InterpolationMode.BILINEAR)
                for a in angles
            ]
        )
        for view in turned:
            error, best = (tried - view).abs().mean((1, 2, 3)).min(0)
            assert error < 2.5
            found.append(float(angles[best]))
    assert len(set(found)) >= 7 and min(found) < -5 and max(found) > 5


def test_pixel_noise_is_as_strong_as_asked_and_repeatable(photos, device):
    def images(**settings):
        views = [View("a"), View("b")]
        loader = ImageTextLoader(
            photos, 10, captions=None, views=views, size=SIZE, device=device, **PLAIN, **settings
        )
        return torch.cat([batch.images.cpu() for batch in loader])

    noisy = images(pixel_noise=0.02, threads=1)
    noise = noisy - images()
    assert noise.std() / 255 == pytest.approx(0.02, rel=0.15)
    assert (torch.corrcoef(noise.flatten(0, 1).flatten(1)) - torch.eye(40)).abs().max() < 0.1
    assert torch.equal(images(pixel_noise=0.02, threads=4, memory=2**20), noisy)


def test_threads_change_no_byte(photos, device):
    def images(**speed):
        loader = ImageTextLoader(
            photos, 20, captions=None, size=32, augment=Augment(), rotate=9, device=device, **speed
        )
        return next(iter(loader)).images

    assert torch.equal(images(threads=1), images(threads=4, memory=2**20))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_and_empty_captions_are_named_and_fail_nothing(photos, tmp_path, device):
    good, png = photos[0].read_bytes(), io.BytesIO()
    Image.open(photos[0]).save(png, "PNG")
    huge = good.replace(b"\x08\x00\x78\x00\xa8", b"\x08\x2e\xe0\x2e\xe0")
    bad = {
        "empty.jpg": (b"", "empty"),
        "page.jpg": (b"<html>404</html>", "not an image"),
        "cut.jpg": (good[: len(good) // 2], "truncated"),
        "cut.png": (png.getvalue()[:-900], "truncated"),
        "garbled.jpg": (good[:2000] + b"\xff\x00" * 200 + good[2400:], "damaged"),
        "huge.jpg": (huge, "12000×12000"),
    }
    for name, (data, _) in (bad | {f"later{n}.jpg": (good, "") for n in range(2)}).items():
        (tmp_path / name).write_bytes(data)
    records = [Record(path, caption=path.name) for path in [*photos, *sorted(tmp_path.iterdir())]]
    records[3] = Record(photos[3], caption=" ")
    with pytest.warns(UserWarning, match="7 of 28 files"):
        loader = ImageTextLoader(records, 7, size=SIZE, max_bad=0.5, device=device, **PLAIN)
    assert "no caption" in loader.skipped[photos[3]]
    for name, (_, reason) in bad.items():
        assert reason in loader.skipped[tmp_path / name]

    (tmp_path / "later0.jpg").write_bytes(good[:900])
    Image.open(photos[5]).resize((90, 200)).save(tmp_path / "later1.jpg")
    batches = list(loader)
    assert [int(batch.filler.sum()) for batch in batches] == [0, 0, 1]
    assert tmp_path / "later0.jpg" in loader.skipped
    for found, image, caption in zip(
        batches[2]["image"].cpu(), batches[2].image, batches[2].caption, strict=True
    ):
        assert caption == loader.paths[image].name
        expected = reference.resize(shown(loader.paths[image])[None], SIZE)
        assert (found - expected).abs().mean() < DECODER_MEAN[device]


def test_indexing_in_threads_leaves_warnings_as_they_were(photos, tmp_path):
    before = list(warnings.filters)
    ImageTextLoader(photos, 4, captions=None, threads=8, index=tmp_path)
    assert not [each for each in warnings.filters if each not in before and each[2] is Warning]


def test_tars_are_read_in_place(photos, tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for path in photos:
            (tmp_path / "text").write_text(f"picture {path.stem}")
            tar.add(path, path.name)
            tar.add(tmp_path / "text", f"{path.stem}.txt")
    (batch,) = ImageTextLoader(tmp_path / "0.tar", 20, size=SIZE, **PLAIN)
    assert batch.caption == [f"picture {path.stem}" for path in photos]
    assert torch.equal(
        batch.images,
        next(iter(ImageTextLoader(photos, 20, captions=None, size=SIZE, **PLAIN))).images,
    )
