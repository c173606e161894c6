"""Two encoders, each with a linear head into one space."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipes.trainers.image_text.corpus import Corpus
from dali_pipes.trainers.image_text.embedder import Embedder, Frozen
from dali_pipes.trainers.image_text.settings import ImageTextSettings
from dali_pipes.trainers.pretrained import (
    ImageEncoder,
    TextEncoder,
    cached,
    encode_texts,
    texts_digest,
)


class Towers(Embedder):
    """`towers(side, inputs)`: a tuned side takes its encoder's inputs, a frozen one its outputs."""

    def __init__(
        self,
        settings: ImageTextSettings,
        device: torch.device,
        frozen: dict[str, Frozen] | None = None,
    ) -> None:
        super().__init__(settings, device, frozen)
        builders: dict[str, Any] = {
            "image": partial(ImageEncoder, settings.image_encoder, settings.size),
            "text": partial(TextEncoder, settings.text_encoder, settings.max_tokens),
        }
        self.tuned, self.heads = nn.ModuleDict(), nn.ModuleDict()
        self.reads_text = settings.pairs == "captions"
        for side in builders if self.reads_text else ["image"]:
            if side in settings.tuned:
                self.tuned[side] = builders[side]().to(device).eval()
            else:
                self.freeze(side, builders[side])
            width = self.image_width() if side == "image" else self._encode_texts(["a"]).shape[1]
            self.heads[side] = nn.Sequential(
                nn.LayerNorm(width, elementwise_affine=False),
                nn.Dropout(settings.dropout),
                nn.Linear(width, settings.projection),
            )

    def forward(self, side: str, inputs: Any) -> Tensor:
        if side in self.tuned:
            inputs = self.tuned[side](**inputs) if side == "text" else self.tuned[side](inputs)
        return self.heads[side](inputs)

    def encoder(self, side: str) -> Any:
        return self.tuned[side] if side in self.tuned else super().encoder(side)

    def text_features(self, texts: Sequence[str]) -> Tensor:
        """(M, F) from the text encoder, on the CPU."""
        if not self.reads_text:
            raise ValueError("this run paired two views of each image, so it has no text tower")
        if "text" in self.tuned:
            return self._encode_texts(texts)
        own = {"texts": texts_digest(texts), "tokens": self.settings.max_tokens}
        key = self.cache_key("text") | own
        return cached(key, lambda: {"features": self._encode_texts(texts)})["features"]

    @torch.no_grad()
    def project(self, side: str, features: Tensor) -> Tensor:
        """(N, D) unit vectors on the CPU, from an encoder's features."""
        parts = [self.heads[side](part.to(self.device)).cpu() for part in features.split(4096)]
        return F.normalize(torch.cat(parts))

    def embed_images(self, features: Tensor) -> Tensor:
        return self.project("image", features)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self.project("text", self.text_features(texts))

    def embed_pairs(self, corpus: Corpus, images: Tensor, texts: Tensor) -> Tensor:
        x, y = self.embed_images(corpus.features)[images], self.embed_texts(corpus.texts)[texts]
        return torch.cat([x, y, x * y], 1)  # The product lets a linear head see their agreement.

    def _encode_texts(self, texts: Sequence[str]) -> Tensor:
        return encode_texts(self.encoder("text"), texts, self.device, self.settings.precision)
