"""What both kinds of model offer: features of images, of texts, and of the two together."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from dali_pipes import presets
from dali_pipes.errors import DataError
from dali_pipes.loaders.images import ImageTextLoader
from dali_pipes.trainers.distributed import collect, on_first_rank
from dali_pipes.trainers.image_text.corpus import Corpus
from dali_pipes.trainers.image_text.settings import CaptionSettings
from dali_pipes.trainers.logs import progress_bar
from dali_pipes.trainers.pretrained import cached, files_digest, weights_digest
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.step import autocast

E = TypeVar("E", bound=nn.Module)


class Frozen(Generic[E]):
    """Holds an encoder that never trains, out of sight of the optimiser and the checkpoint."""

    def __init__(self, encoder: E, device: torch.device) -> None:
        self.encoder = encoder.to(device).eval().requires_grad_(False)

    @cached_property
    def digest(self) -> str:
        """Of its weights."""
        return weights_digest(self.encoder)


class Embedder(nn.Module):
    """A model of images and captions. The `embed_*` methods give float32 on the CPU.

    Args:
        frozen: encoders by side, "image" or "text". What it lacks is loaded and added, so that
            models which are given one dict share them.
    """

    reads_text = True

    def __init__(
        self, settings: CaptionSettings, device: torch.device, frozen: dict[str, Frozen] | None
    ) -> None:
        super().__init__()
        self.settings, self.device = settings, device
        self.frozen = {} if frozen is None else frozen

    @classmethod
    def of_run(
        cls, run: Run, kind: type[CaptionSettings], device: torch.device, **now: Any
    ) -> Self:
        """A run's best model, in eval mode. `now` replaces settings of the machine."""
        checkpoint: dict[str, Any] = on_first_rank(
            lambda: run.read_checkpoint() | {"optimizer": None}
        )
        model = cls(kind.parse(checkpoint["settings"] | now), device, None)
        weights = (checkpoint["best"] or checkpoint["method"]).items()
        model.load_state_dict({k[6:]: v for k, v in weights if k.startswith("model.")})
        return model.to(device).eval()

    def freeze(self, side: str, build: Callable[[], E]) -> E:
        """The frozen encoder of a side."""
        if side not in self.frozen:
            # One with random weights must come out the same whenever it is built.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                self.frozen[side] = Frozen(build(), self.device)
        return self.frozen[side].encoder

    def get_extra_state(self) -> dict[str, str]:
        return {side: frozen.digest for side, frozen in self.frozen.items()}

    def set_extra_state(self, state: dict[str, str]) -> None:
        for side, digest in self.get_extra_state().items():
            if state.get(side) != digest:
                raise DataError(f"the frozen {side} encoder's weights have changed since training")

    def encoder(self, side: str) -> Any:
        """The encoder of "image" or "text"."""
        return self.frozen[side].encoder

    def embed_images(self, features: Tensor) -> Tensor:
        """(N, D) from a corpus's `features` (N, F)."""
        raise NotImplementedError

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """(M, D)."""
        raise NotImplementedError

    def embed_pairs(self, corpus: Corpus, images: Tensor, texts: Tensor) -> Tensor:
        """(P, J) joint features of the corpus's `images` (P,), each with one of `texts` (P,)."""
        raise NotImplementedError

    def autocast(self) -> torch.autocast:
        """The context of the `precision` setting."""
        return autocast(self.device, self.settings.precision)

    def image_width(self) -> int:
        """The length of the image encoder's features."""
        encoder = self.encoder("image").eval()
        side = encoder.preprocessing.size
        with torch.no_grad():
            return encoder(torch.zeros(1, 3, side, side, device=self.device)).shape[1]

    def open(self, sources: Sequence[Path], batch_size: int, **keywords: Any) -> ImageTextLoader:
        """A loader of images as the encoder wants them. Keywords replace the run's settings."""
        own = self.settings.model_dump(include={"root", "columns", "encoding", "threads", "index"})
        own |= self.encoder("image").preprocessing.keywords()
        source = sources[0] if len(sources) == 1 else sources
        return ImageTextLoader(source, batch_size, device=self.device, **own | keywords)

    def corpus(self, sources: Sequence[Path], batch_size: int = 32, **keywords: Any) -> Corpus:
        """The usable images of some sources, through the image encoder. Ranks share the work."""
        how = self.encoder("image").preprocessing
        still = presets.evaluation(1, stride=None, zoom=how.zoom) | {"captions": "first"}
        with self.open(sources, batch_size, **still | keywords) as loader:
            if "image" in self.frozen:
                key = self.cache_key("image") | asdict(how) | {"files": files_digest(loader.paths)}
                found = cached(key, lambda: self._encode(loader))
            else:
                found = self._encode(loader)
        kept = found["image"].tolist()
        if not kept:
            raise DataError(f"no image of {sources[0]} could be read")
        paths, labels = [loader.paths[image] for image in kept], []
        if loader.labels is not None and loader.labels.ndim == 1:
            name = loader.classes.__getitem__ if loader.classes else str
            labels = [None if label < 0 else name(label) for label in loader.labels[kept].tolist()]
        # Damage that another rank met shows only as a missing row.
        skipped = sorted({*loader.skipped, *loader.paths} - set(paths))
        return Corpus(paths, [loader.captions[i] for i in kept], found["features"], labels, skipped)

    def held_out(self) -> tuple[Sequence[Path], str | None] | None:
        """The sources and the split to validate on, if any."""
        val, split = self.settings.val, self.settings.val_split
        return ([val] if val else self.settings.data, split) if val or split else None

    def cache_key(self, side: str) -> dict[str, Any]:
        """What any output of a frozen encoder depends on."""
        with self.autocast():
            narrow = torch.is_autocast_enabled(self.device.type)
        return {"side": side, "weights": self.frozen[side].digest, "bf16": narrow}

    @torch.no_grad()
    def _encode(self, loader: ImageTextLoader) -> dict[str, Tensor]:
        images, features = [], []
        with progress_bar() as bar:
            task = bar.add_task("images", total=len(loader), figures="")
            for batch in loader:
                with self.autocast():
                    output = self.encoder("image")(batch.images[:, 0])
                images.append(batch.image[~batch.filler].cpu())
                features.append(output[~batch.filler].float().cpu())
                bar.advance(task)
        image, feature = collect(torch.cat(images), torch.cat(features))
        return {"image": image, "features": feature}
