"""Multilingual contrast: with one image, captions that describe it in two languages come close.

An anchor's candidates all share its image, so the image alone cannot pick the positive. A weak pair
says different things, so the KL term holds its joint embeddings near to what the texts alone give.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from dali_pipes.trainers.distributed import mean_over_ranks
from dali_pipes.trainers.image_text.corpus import Corpus
from dali_pipes.trainers.image_text.embedder import Frozen
from dali_pipes.trainers.logs import say
from dali_pipes.trainers.method import Encode, Loader, Method
from dali_pipes.trainers.multilingual.candidates import Candidates, Drawn
from dali_pipes.trainers.multilingual.fusion import Fusion
from dali_pipes.trainers.multilingual.loss import candidate_losses, log_probabilities
from dali_pipes.trainers.multilingual.settings import MultilingualSettings


class MultilingualContrast(Method):
    """A `Fusion` encoder, trained on a mix of strict and weak pairs."""

    model: Fusion

    def __init__(
        self,
        settings: MultilingualSettings,
        device: torch.device,
        frozen: dict[str, Frozen] | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.device = settings, device
        self.model = model = Fusion(settings, device, frozen)
        self.rate_factors = {"model.layers.": settings.encoder_rate}
        self.corpus = corpus = model.corpus(settings.data, split=settings.split)
        self.candidates = Candidates(corpus, settings)
        languages = ", ".join(f"{name} {len(rows):,}" for name, rows in corpus.languages.items())
        kinds = ", ".join(f"{kind} {count:,}" for kind, count in self.candidates.counts.items())
        say(f"Captions: {languages}. Of {len(corpus.paths):,} images, with pairs: {kinds}.")
        self.batches = corpus.rows(self.candidates.images, settings)
        model.keep(corpus.texts)
        if held_out := model.held_out():
            self.best_metric = "positive_first"
            self.val = model.corpus(held_out[0], split=held_out[1])
            candidates = Candidates(self.val, settings)
            self.questions = candidates.draw(candidates.images, np.random.default_rng(0))
            model.keep(self.val.texts)

    def loader(self, epoch: int) -> Loader:
        return self.batches

    def loss(self, batch: dict[str, Tensor], encode: Encode) -> Mapping[str, Tensor]:
        settings, random = self.settings, np.random.default_rng(int(torch.randint(1 << 62, ())))
        drawn = self.candidates.draw(batch["image"], random)
        distinct, place = drawn.texts.to(self.device).unique(return_inverse=True)
        states, mask = self.model.states(self.corpus.texts_at(distinct))
        images = self.corpus.features[drawn.image].to(self.device)
        images, flat = images.repeat_interleave(place.shape[1], 0), place.flatten()
        joint = encode(states[flat], mask[flat], images).unflatten(0, place.shape)
        text = encode(states, mask)[place]

        contrastive, kl, text_only = candidate_losses(
            joint, text, settings.temperature, drawn.valid
        )
        strict = drawn.strict.to(self.device)
        has_text_term = {"strict": strict, "weak": ~strict, "all": strict | True}[
            settings.text_pairs
        ]
        real = ~batch["filler"].repeat_interleave(settings.positives).to(self.device)
        terms = {"contrastive": contrastive, "kl": kl * ~strict, "text": text_only * has_text_term}
        means = {name: mean_over_ranks(term, real) for name, term in terms.items()}
        regularisers = settings.kl_weight * means["kl"] + settings.text_weight * means["text"]
        return {"loss": means["contrastive"] + regularisers, **means}

    def validate(self, epoch: int) -> Mapping[str, float]:
        if not self.best_metric:
            return {}
        return {self.best_metric: self.positive_first(self.val, self.questions)}

    def positive_first(self, corpus: Corpus, drawn: Drawn) -> float:
        """How often, in percent, an anchor is nearer to its positive than to any negative."""
        images = drawn.image.repeat_interleave(drawn.texts.shape[1])
        joint = self.model.embed_pairs(corpus, images, drawn.texts.flatten())
        joint = joint.unflatten(0, drawn.texts.shape)
        odds = log_probabilities(joint, self.settings.temperature, drawn.valid)
        return 100 * float((odds[:, 0] > odds[:, 1:].amax(1)).float().mean())

    def exports(self) -> Mapping[str, nn.Module]:
        parts = {"layers": self.model.layers, "to_tokens": self.model.to_tokens}
        return {"fusion": nn.ModuleDict(parts)}
