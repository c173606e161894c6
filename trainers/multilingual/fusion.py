"""One encoder for an image with a text, and for a text alone.

A pretrained text model is cut in two. Its lower layers are frozen and read the text. Its top layers
train, and read those states together with a few tokens made from the image's frozen features.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dali_pipes import checks
from dali_pipes.trainers.distributed import collect, rank, world_size
from dali_pipes.trainers.image_text.corpus import Corpus
from dali_pipes.trainers.image_text.embedder import Embedder, Frozen
from dali_pipes.trainers.logs import progress_bar
from dali_pipes.trainers.multilingual.settings import MultilingualSettings
from dali_pipes.trainers.pretrained import ImageEncoder, TextEncoder, cached, texts_digest

KINDS = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
"""Text models whose layers need nothing but states and a mask."""
KEPT_BYTES = 4 << 30
"""The lower layers' states are cached if they would fit in this, every caption at full length."""
TEXTS_AT_ONCE = 128


class Fusion(Embedder):
    """`fusion(states, mask, images)` is the joint embedding; without `images`, the text's."""

    def __init__(
        self,
        settings: MultilingualSettings,
        device: torch.device,
        frozen: dict[str, Frozen] | None = None,
    ) -> None:
        super().__init__(settings, device, frozen)
        self.freeze("image", partial(ImageEncoder, settings.image_encoder, settings.size))
        lower = self.freeze("text", partial(LowerLayers, settings))
        self.layers = deepcopy(lower.top).requires_grad_()
        features = self.image_width()
        self.to_tokens = nn.Sequential(
            nn.LayerNorm(features, elementwise_affine=False),
            nn.Dropout(settings.dropout),
            nn.Linear(features, settings.image_tokens * lower.width),
            nn.Unflatten(1, (settings.image_tokens, lower.width)),
            # The norm that the text's states last passed gives the image's tokens their scale.
            deepcopy(lower.last_norm()).requires_grad_(),
        )

    def forward(self, states: Tensor, mask: Tensor, images: Tensor | None = None) -> Tensor:
        """(N, D) from `states` (N, L, D), their `mask` (N, L) and image features (N, F)."""
        # Texts of one length go together: most of a batch is otherwise padding.
        order = mask.sum(1).argsort(stable=True)
        parts = []
        for rows in order.tensor_split(min(-(-len(order) // 32), 4)):
            used = int(mask[rows].sum(1).max())
            own = None if images is None else images[rows]
            parts.append(self._fuse(states[rows, :used], mask[rows, :used], own))
        return torch.cat(parts)[order.argsort()]

    def _fuse(self, states: Tensor, mask: Tensor, images: Tensor | None) -> Tensor:
        shares = mask / mask.sum(1, keepdim=True).clamp(min=1)
        if images is not None:
            tokens = self.to_tokens(images).float()
            states = torch.cat([tokens, states], 1)
            # The mean of the image's tokens plus the mean of the text's, however long that is.
            shares = torch.cat([torch.full_like(tokens[..., 0], 1 / tokens.shape[1]), shares], 1)
        barred = torch.where(shares > 0, 0.0, -1e4)[:, None, None]
        for layer in self.layers:
            states = layer(states, barred)
        return (states.float() * shares[..., None]).sum(1)

    def states(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """What `forward` takes of some texts."""
        with self.autocast():
            parts = self.encoder("text")(texts)
        lengths = torch.tensor(list(map(len, parts)), device=self.device)
        padded = pad_sequence(parts, batch_first=True).to(self.device)
        return padded, torch.arange(padded.shape[1], device=self.device) < lengths[:, None]

    def keep(self, texts: Sequence[str]) -> None:
        """Run the lower layers on `texts` once and for all, if their states fit in `KEPT_BYTES`."""
        lower: LowerLayers = self.encoder("text")
        texts = sorted(set(map(str, texts)), key=lambda text: (len(text), text))
        size = len(texts) * self.settings.max_tokens * lower.width * 4
        if size > KEPT_BYTES or lower.kept.keys() >= set(texts):
            return

        def compute() -> dict[str, Tensor]:
            parts = []
            with progress_bar() as bar, self.autocast():
                task = bar.add_task("captions", total=len(texts), figures="")
                for start in range(0, len(texts), TEXTS_AT_ONCE):
                    parts += lower(texts[start : start + TEXTS_AT_ONCE])
                    bar.update(task, completed=len(parts))
            return {"states": torch.cat(parts), "lengths": torch.tensor(list(map(len, parts)))}

        own = {"texts": texts_digest(texts), "tokens": self.settings.max_tokens}
        found = cached(self.cache_key("text") | own, compute)
        lower.kept |= zip(texts, found["states"].split(found["lengths"].tolist()), strict=True)

    def embed_images(self, features: Tensor) -> Tensor:
        return self._embed([""] * len(features), features.__getitem__)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self._embed(texts, None)

    def embed_pairs(self, corpus: Corpus, images: Tensor, texts: Tensor) -> Tensor:
        return self._embed(corpus.texts_at(texts), lambda rows: corpus.features[images[rows]])

    @torch.no_grad()
    def _embed(self, texts: Sequence[str], features: Callable[[Tensor], Tensor] | None) -> Tensor:
        """Ranks share the work. Equal texts go together, so the lower layers read them once."""
        order = torch.tensor(sorted(range(len(texts)), key=lambda i: (len(texts[i]), texts[i])))
        own = order.split(TEXTS_AT_ONCE)[rank() :: world_size()]
        parts = [torch.empty(0, self.encoder("text").width)]
        for rows in own:
            states, mask = self.states([texts[row] for row in rows.tolist()])
            images = None if features is None else features(rows).to(self.device)
            with self.autocast():
                parts.append(self(states, mask, images).cpu())
        return collect(torch.cat([order[:0], *own]), torch.cat(parts))[1]


class LowerLayers(nn.Module):
    """A text model without its `top` layers: texts to each one's (L, D) states, on the CPU."""

    def __init__(self, settings: MultilingualSettings) -> None:
        super().__init__()
        self.text = TextEncoder(settings.text_encoder, settings.max_tokens)
        network = self.text.network
        kind = getattr(getattr(network, "config", None), "model_type", settings.text_encoder)
        checks.one_of("the kind of text_encoder", kind, KINDS)
        stack = network.transformer if kind == "distilbert" else network.encoder
        cut = len(stack.layer) - checks.whole(
            "fusion_layers", settings.fusion_layers, 1, len(stack.layer)
        )
        stack.layer, self.top = stack.layer[:cut], stack.layer[cut:]
        network.pooler = None
        self.text.tokenizer.padding_side = "right"  # type: ignore[union-attr]
        self.width: int = network.config.hidden_size
        self.kept: dict[str, Tensor] = {}

    def last_norm(self) -> nn.LayerNorm:
        """The one that made the states."""
        norms = [module for module in self.text.modules() if isinstance(module, nn.LayerNorm)]
        fits = norms[-1].normalized_shape == (self.width,)  # ELECTRA's embeddings are narrower.
        return norms[-1] if fits else nn.LayerNorm(self.width)

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> list[Tensor]:
        found = {}
        if new := [text for text in dict.fromkeys(texts) if text not in self.kept]:
            tokens, network = self.text.tokenize(new), self.text.network
            states = network(**{name: each.to(network.device) for name, each in tokens.items()})
            lengths = tokens["attention_mask"].sum(1).tolist()
            rows = zip(new, states.last_hidden_state.float().cpu(), lengths, strict=True)
            found = {text: row[:length] for text, row, length in rows}
        return [found[text] if text in found else self.kept[text] for text in texts]
