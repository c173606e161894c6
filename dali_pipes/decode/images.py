"""DALI's image decoder, rotation and noise: nvJPEG on a GPU, and the same graph on a CPU."""

import io
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dali_pipes import colour
from dali_pipes.decode.packets import StaleEntry
from dali_pipes.decode.pictures import Pictures, packed_planes
from dali_pipes.decode.pipelines import Pipelines
from dali_pipes.index.entry import Entry, Stream
from dali_pipes.media import MediaFile

MOST_IMAGES = 16
"""In one run of a pipeline."""

# Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")


class Alterations(NamedTuple):
    """What DALI does to each view's copy of an image, before the kernel crops it."""

    rotate: float
    """The largest angle either way, in degrees."""
    noise: float
    """The deviation of the noise, in levels of 255 at the output's size."""
    views: int
    size: tuple[int, int]

    @property
    def copies(self) -> int:
        return self.views if self.rotate or self.noise else 1


class Encoded(NamedTuple):
    data: NDArray[np.uint8]
    stream: Stream
    luck: int


def read_image(file: MediaFile, entry: Entry, frames: object = None) -> NDArray[np.uint8]:
    """The file's bytes, in a format that DALI shows as Pillow does."""
    data = file.read_at(0, file.size)
    if zlib.crc32(data) != entry.packets["crc"][0]:
        raise StaleEntry("its bytes are not those that were indexed")
    if entry.stream.codec == "other":
        image, buffer = (
            ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=FORMATS)),
            io.BytesIO(),
        )
        if image.mode.startswith("I;16"):  # which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image.convert("RGB").save(buffer, "BMP")
        data = buffer.getvalue()
    return np.frombuffer(data, np.uint8)


class ImageDecoder:
    def __init__(self, device: torch.device, alterations: Alterations) -> None:
        self._alterations = alterations
        # DALI takes one random state for a run, so noise must not depend on who shares the run.
        self.most_at_once = 1 if alterations.noise else MOST_IMAGES
        self._pipelines = Pipelines(device, self.most_at_once, lambda on: _graph(on, alterations))

    def decode(self, images: Sequence[Encoded]) -> list[Pictures]:
        """Upright, packed RGB on the device, with a frame for each copy. One failure fails all."""
        asked = self._alterations
        inputs: dict[str, Any] = {"encoded": [each.data for each in images]}
        for view in range(asked.copies if asked.rotate or asked.noise else 0):
            words = np.array(
                [np.random.SeedSequence([each.luck, view]).generate_state(8) for each in images]
            )
            if asked.rotate:
                inputs[f"angle{view}"] = np.float32(asked.rotate * (words[:, 7] / 2**31 - 1))
            if asked.noise:
                inputs[f"state{view}"] = words * (np.arange(8) < 6)  # a key, a counter, and phase 0
        if asked.noise:  # shrinking by s leaves about 2 / 3s of it
            shrink = np.sqrt([np.prod(each.stream.size) / np.prod(asked.size) for each in images])
            inputs["deviation"] = np.float32(asked.noise * 1.5 * np.maximum(shrink, 1))
        outputs = self._pipelines.run(**inputs)

        frames, to_rgb, decoded = np.arange(len(outputs)), colour.to_rgb("rgb", True), []
        for place, (_, stream, _) in enumerate(images):
            copies = [each[place] for each in outputs]
            if copies[0].shape() != [*stream.size, 3]:
                raise RuntimeError(f"its header says {stream.size}, but it is {copies[0].shape()}")
            planes = packed_planes(
                np.array([each.data_ptr() for each in copies]), 3 * stream.size[1]
            )
            decoded.append(
                Pictures(frames, planes, stream, to_rgb, outputs, 3, on_gpu=self._pipelines.gpu)
            )
        return decoded


def _graph(device: str, asked: Alterations) -> list[Any]:
    from nvidia.dali import fn, types

    encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1, no_copy=device == "cpu")
    # Without fancy upsampling, nvJPEG's colour edges differ from Pillow's.
    image = fn.decoders.image(encoded, device=device, jpeg_fancy_upsampling=True, affine=False)
    deviation = fn.external_source(name="deviation") if asked.noise else None
    copies = [image] * asked.copies
    for view, copy in enumerate(copies):
        if asked.rotate:
            copy = fn.rotate(
                copy, angle=fn.external_source(name=f"angle{view}"), keep_size=True, fill_value=0
            )
        if asked.noise:  # DALI 2.4 has no documented way to give one run its own random state
            copy = fn.noise.gaussian(
                copy, stddev=deviation, _random_state=fn.external_source(name=f"state{view}")
            )
        copies[view] = copy
    return copies
