"""Image-text contrast: an image and its caption, or two views of it, meet in one space."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipes import presets
from dali_pipes.loaders.images import ImageTextLoader
from dali_pipes.trainers.distributed import world_size
from dali_pipes.trainers.image_text.corpus import Corpus
from dali_pipes.trainers.image_text.embedder import Frozen
from dali_pipes.trainers.image_text.loss import CNInfoNCE
from dali_pipes.trainers.image_text.settings import ImageTextSettings
from dali_pipes.trainers.image_text.towers import Towers
from dali_pipes.trainers.method import Encode, Loader, Method
from dali_pipes.trainers.ranking import retrieval_scores


class ImageTextContrast(Method):
    """`Towers`, trained with `CNInfoNCE`. Each epoch takes every image with one of its captions."""

    model: Towers

    def __init__(
        self,
        settings: ImageTextSettings,
        device: torch.device,
        frozen: dict[str, Frozen] | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.device = settings, device
        self.model = model = Towers(settings, device, frozen)
        weight = 1.0 if settings.loss == "cn-infonce" else None
        self.criterion = CNInfoNCE(settings.temperature, weight, settings.learn_temperature)
        self.rate_factors = {"model.tuned.": settings.encoder_rate}
        self.best_metric = "rsum" if model.held_out() else None

        self.batches: Loader
        if "image" in settings.tuned:
            self.batches = loader = self._pictures()
            self.corpus = Corpus(loader.paths, loader.captions, torch.empty(len(loader.paths), 0))
        else:
            self.corpus = model.corpus(settings.data, split=settings.split)
            self.batches = self.corpus.rows(torch.arange(len(self.corpus.paths)), settings)
        if "text" in model.frozen:
            self.text_features = model.text_features(self.corpus.texts)
        self._read_held_out()  # now, so that a fault in it is not found an epoch later

    def _pictures(self) -> ImageTextLoader:
        settings = self.settings
        recipe: dict[str, Any] = {"augment": presets.clip()["augment"], "captions": "first"}
        if settings.pairs == "views":
            recipe = {"views": presets.TWO_VIEWS, "captions": None}
            recipe |= settings.model_dump(include={"rotate", "pixel_noise"})
        recipe |= settings.model_dump(include={"split", "seed"})
        open_loader = partial(self.model.open, settings.data, settings.batch_size, **recipe)
        loader = open_loader(drop_last=False)
        # A last batch of a few images would spoil BatchNorm's statistics.
        full = len(loader.paths) >= settings.batch_size * world_size()
        return open_loader(drop_last=True) if full else loader

    def _read_held_out(self) -> None:
        if held_out := self.model.held_out():
            self.val = self.model.corpus(held_out[0], split=held_out[1])
            self.val_texts = self.model.text_features(self.val.texts)

    def loader(self, epoch: int) -> Loader:
        return self.batches

    def loss(self, batch: Any, encode: Encode) -> Mapping[str, Tensor]:
        rows = batch if isinstance(batch, dict) else {"image": batch.image, "filler": batch.filler}
        image = rows["image"].cpu()
        if self.settings.pairs == "views":
            views = encode("image", batch.images.flatten(0, 1)).unflatten(0, (-1, 2))
            x, y, ids = views[:, 0], views[:, 1], image
        else:
            corpus = self.corpus
            text = corpus.firsts[image] + torch.randint(1 << 62, image.shape) % corpus.counts[image]
            pictures = corpus.features[image] if isinstance(batch, dict) else batch.images[:, 0]
            x, y = encode("image", pictures.to(self.device)), encode("text", self._words(text))
            ids = torch.stack([image, corpus.text_ids[text]], 1)
        figures = {"loss": self.criterion(x, y, ids, ~rows["filler"])}
        figures["temperature"] = self.criterion.temperature
        return figures if self.criterion.weight is None else figures | {"w": self.criterion.weight}

    def _words(self, text: Tensor) -> Any:
        if "text" in self.model.frozen:
            return self.text_features[text].to(self.device)
        tokens = self.model.encoder("text").tokenize(self.corpus.texts_at(text))
        return {name: values.to(self.device) for name, values in tokens.items()}

    def validate(self, epoch: int) -> Mapping[str, float]:
        if not self.best_metric:
            return {}
        if self.settings.tuned:
            self._read_held_out()
        images = self.model.project("image", self.val.features).to(self.device)
        texts = self.model.project("text", self.val_texts).to(self.device)
        owner, ids = self.val.owner, self.val.text_ids
        scores = retrieval_scores(images, texts, owner, text_ids=ids, item="image")
        return {name: scores[name] for name in ("text_to_image_r1", "image_to_text_r1", "rsum")}

    def exports(self) -> Mapping[str, nn.Module]:
        tuned = {f"{side}_encoder": self.model.encoder(side).network for side in self.model.tuned}
        return tuned | {"heads": self.model.heads}

    def close(self) -> None:
        if isinstance(self.batches, ImageTextLoader):
            self.batches.close()
