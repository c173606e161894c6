"""`ImageTextLoader`: one or more views of each image, with a caption."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from dali_pipes import checks
from dali_pipes.decode.images import Alterations, Encoded, ImageDecoder, read_image
from dali_pipes.decode.pictures import Pictures
from dali_pipes.decode.pipelines import gist
from dali_pipes.errors import BrokenFile
from dali_pipes.index.entry import Entry
from dali_pipes.index.videos import Videos
from dali_pipes.loaders.assembly import Finish
from dali_pipes.loaders.batch import PairBatch
from dali_pipes.loaders.routing import FILE_ERRORS, Decoders, Wanted, read_with
from dali_pipes.loaders.stats import Meter
from dali_pipes.loaders.text import TextBatch, VideoTextLoader
from dali_pipes.plan.random import Dice
from dali_pipes.recipe import View
from dali_pipes.render.devices import Renderer
from dali_pipes.sources import Source

_IMAGE = (View("image"),)
_LAYOUTS = {"CHW": "TCHW", "HWC": "THWC"}
_OF_VIDEOS = ("frames", "strides", "fps", "window", "single_shot", "decoder", "ffmpeg_share")


@dataclass(repr=False, eq=False)
class ImageBatch(TextBatch):
    """A `TextBatch` whose `clips` have no time axis."""

    @property
    def images(self) -> torch.Tensor:
        """(B, V, 3, H, W), or (B, V, H, W, 3)."""
        return self.clips

    @property
    def image(self) -> torch.Tensor:
        """(B,) positions in `loader.paths`."""
        return self.video


class ImageTextLoader(VideoTextLoader):
    """Yields an `ImageBatch`. Beside `VideoTextLoader`'s keywords, less those of time, it takes:

    Args:
        rotate: Each view is turned by up to this many degrees either way, before it is cropped.
        pixel_noise: The deviation of Gaussian noise on a scale of 0..1, about as it is at `size`.
        layout: The order of an image's axes.
    """

    _media = "image"

    def __init__(
        self,
        source: Source,
        batch_size: int = 64,
        *,
        size: int | tuple[int, int] = 224,
        views: Sequence[View] = _IMAGE,
        rotate: float = 0,
        pixel_noise: float = 0,
        layout: Literal["CHW", "HWC"] = "CHW",
        **settings: Any,
    ) -> None:
        if given := [name for name in _OF_VIDEOS if name in settings]:
            raise TypeError(f"{given[0]} is a keyword for videos, not for images")
        self._rotate = checks.number("rotate", rotate, 0, 180)
        self._pixel_noise = checks.number("pixel_noise", pixel_noise, 0, 1)
        settings["layout"] = _LAYOUTS[checks.one_of("layout", layout, _LAYOUTS)]
        super().__init__(source, batch_size, size=size, views=views, frames=1, **settings)

    def __repr__(self) -> str:
        return super().__repr__().replace(" videos, ", " images, ", 1)

    def _decoders(self, renderer: Renderer) -> Decoders:
        views, size = len(self.recipe.views), self.recipe.size
        alterations = Alterations(self._rotate, 255 * self._pixel_noise, views, size)
        return _ImageDecoders(self._videos, self._meter, renderer, alterations)

    def _finish(self) -> Finish:
        add_text = super()._finish()

        def finish(batch: PairBatch, samples: NDArray[np.int64], dice: Dice) -> ImageBatch:
            stills = replace(batch, clips=batch.clips[:, :, 0])
            return ImageBatch(**vars(add_text(stills, samples, dice)))

        return finish

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"rotate": self._rotate, "pixel_noise": self._pixel_noise}


class _ImageDecoders:
    def __init__(
        self, videos: Videos, meter: Meter, renderer: Renderer, alterations: Alterations
    ) -> None:
        self._videos, self._meter, self._renderer = videos, meter, renderer
        self._decoder = ImageDecoder(renderer.device, alterations)
        self._bytes_a_pixel = 3 + 3 * alterations.copies * (
            bool(alterations.rotate) + bool(alterations.noise)
        )
        self.most_at_once = self._decoder.most_at_once

    def uses_dali(self, sample: int, entry: Entry) -> bool:
        return True

    def cost(self, wanted: Wanted, use_dali: bool) -> int:
        height, width = wanted.entry.stream.size
        return height * width * self._bytes_a_pixel

    def decode(self, videos: Sequence[Wanted], use_dali: bool) -> list[Pictures | Exception]:
        try:
            images = [
                Encoded(
                    read_with(read_image, each, self._videos, self._meter),
                    each.entry.stream,
                    each.luck,
                )
                for each in videos
            ]
            with self._meter.timing("decode"):
                decoded = self._decoder.decode(images)
        except (RuntimeError, *FILE_ERRORS) as error:
            if len(videos) > 1:  # DALI does not say which one is at fault
                return [self.decode([each], use_dali)[0] for each in videos]
            if isinstance(error, FILE_ERRORS):
                return [error.with_traceback(None)]
            if "decode" not in str(error) and "header" not in str(error):
                raise  # such as a lack of memory, which is not the file's fault
            return [BrokenFile(f"damaged: {gist(error)}")]
        self._meter.count_decoded("dali", len(videos))
        return [self._renderer.adopt(each) for each in decoded]

    def warn(self) -> None: ...
