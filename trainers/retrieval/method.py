"""Retrieval through wrong captions: two models, each told by the other which pairs to trust.

Networks learn what most pairs agree on before they memorise the rest, so after a short warm-up a
wrong caption has a high loss. After each epoch a mixture over every pair's loss gives the chance
that it is clean, and the next epoch weighs the pair, or sets its margin, by that.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor, nn

from dali_pipes import Augment, DataError, View
from dali_pipes.trainers.distributed import gather, mean_over_ranks, on_first_rank
from dali_pipes.trainers.distributed import sum_over_ranks as total
from dali_pipes.trainers.logs import say
from dali_pipes.trainers.method import Encode, Loader, Method
from dali_pipes.trainers.ranking import match_ranks, retrieval_scores
from dali_pipes.trainers.retrieval import losses
from dali_pipes.trainers.retrieval.data import Pairs, embed_texts, embed_videos, read_pairs
from dali_pipes.trainers.retrieval.losses import SUBSETS, Similarities
from dali_pipes.trainers.retrieval.mixture import posteriors
from dali_pipes.trainers.retrieval.model import SIDES, Encoders, Twins, joined
from dali_pipes.trainers.retrieval.settings import READING, RetrievalSettings
from dali_pipes.trainers.rows import RowLoader
from dali_pipes.trainers.video.encoders import ENCODERS

MIN_VIDEOS, MAX_HELD_OUT = 4, 1000
SCORED_TOGETHER = 256
"""Pairs that are each other's negatives when every pair's loss is taken."""


class Retrieval(Method):
    """Trains `Twins`. `pairs` and `val` stand in for reading the settings' files."""

    best_metric = "rsum"
    model: Twins
    clean: Tensor
    """(2, P) each pair's posterior under each model, after the last epoch."""
    warm: Tensor
    """Whether the warm-up is over."""

    def __init__(
        self,
        settings: RetrievalSettings,
        device: torch.device,
        pairs: Pairs | None = None,
        val: Pairs | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.device = settings, device
        # The best epoch of a long warm-up is an early one, and must not end the run.
        self.patience = settings.patience + (settings.warmup_epochs or 0)
        self.encoders = Encoders(settings, device)
        options = settings.model_dump(include=READING)
        self.pairs = pairs or read_pairs(settings.data, self.encoders, options)
        if val is None and (settings.val or settings.val_split):
            options |= {"split": settings.val_split, "root": settings.val_root or settings.root}
            val = read_pairs(settings.val or settings.data, self.encoders, options)
            if val.open and (shared := set(val.paths) & set(self.pairs.paths)):
                say(f"{len(shared):,} validation videos are also trained on, which rewards memory.")
        self.val, self.held_out = val, self._hold_out(val is None)
        self.model = self._new_model()
        self.register_buffer("clean", torch.ones(2, len(self.pairs.owner)))
        self.register_buffer("warm", torch.tensor(False))
        self._loader, self._told = self._new_loader(), False

    # Setting up

    def _hold_out(self, wanted: bool) -> Tensor:
        """(P,) True for the pairs of the files that validate."""
        pairs = self.pairs
        # By file, since the parts of one video are much alike.
        files = {path: number for number, path in enumerate(dict.fromkeys(pairs.paths))}
        file = torch.tensor([files[path] for path in pairs.paths])[pairs.owner]
        if len(captioned := file.unique()) < (least := MIN_VIDEOS if wanted else 2):
            raise DataError(
                f"{pairs.origin} has {len(captioned)} usable videos; training needs {least}"
            )
        count = min(round(self.settings.hold_out * len(captioned)), len(captioned) - 2)
        generator = torch.Generator().manual_seed(self.settings.seed)
        chosen = captioned[torch.randperm(len(captioned), generator=generator)]
        return torch.isin(file, chosen[: min(max(count, 2), MAX_HELD_OUT) * wanted])

    def _new_model(self) -> Twins:
        settings, features = self.settings, self.pairs.features
        widths = {
            s: features[s].shape[-1] if s in features else self.encoders.width(s) for s in SIDES
        }
        model = Twins(widths, settings)
        for side, values in features.items():
            rows = values[self.pairs.readable] if side == "video" else values
            for tower in getattr(model, side):
                tower.centre.copy_(rows.flatten(0, -2).mean(0))
        untrained = {
            "video": settings.video_encoder in ENCODERS and settings.weights is None,
            "text": settings.text_encoder == "words",
        }
        self.rate_factors = {
            f"model.{side}.{number}.encoder.": settings.encoder_rate or (1 if new else 0.002)
            for side, new in untrained.items()
            for number in range(2)
        }
        return model

    def _new_loader(self) -> Loader:
        settings, pairs = self.settings, self.pairs
        if "video" in pairs.features:
            rows = (~self.held_out & pairs.readable[pairs.owner]).nonzero()[:, 0]
            # With these columns, a run does not resume on other captions or other owners.
            checksums = torch.tensor([zlib.crc32(ascii(text).encode()) for text in pairs.texts])
            columns = {
                "pair": rows,
                "owner": pairs.owner[rows],
                "text": checksums[pairs.text[rows]],
            }
            return RowLoader(columns, batch_size=settings.batch_size, seed=settings.seed)
        assert pairs.open is not None
        how = self.encoders.video.preprocessing
        return pairs.open(
            settings.batch_size,
            captions="each",
            tokenizer=self.encoders.text.tokenize if settings.trains("text") else None,
            views=[View("clip", speed=settings.stride or "spread")],
            # No flips and no change of colour: captions tell left from right, and red from blue.
            augment=Augment.only(zoom=(how.zoom, 1.25 * how.zoom)),
            frames=settings.frames,
            seed=settings.seed,
            drop_last=False,
            **how.keywords(),
        )

    # A step

    def loader(self, epoch: int) -> Loader:
        return self._loader

    def loss(self, batch: Any, encode: Encode) -> Tensor:
        settings = self.settings
        rows, counted, videos, texts = self._inputs(batch)
        video, text = (ids[rows].to(self.device) for ids in (self.pairs.owner, self.pairs.text))
        scores = Similarities.across_ranks(
            encode("video", videos), encode("text", texts), video, text, counted
        )
        clean, hardest = self.clean[:, rows], settings.negatives == "hardest"
        if not self.warm or settings.loss == "infonce":
            each = self._plain_losses(scores)
        elif settings.loss == "triplet":
            each = scores.triplet(settings.margin, hardest)
        elif settings.loss == "weighted_infonce":
            # Each model follows the other's opinion, so that it does not confirm its own mistakes.
            weights = clean.flip(0) * counted
            usual = total(weights.sum(1, keepdim=True)) / total(counted.sum()).clamp(min=1)
            each = scores.info_nce(settings.temperature) * weights / usual.clamp(min=1e-3)
        else:
            lead = scores.lead().detach()
            whole_batch = gather(lead.T[counted])[1][0].T
            match = losses.predicted_match(lead, settings.margin, whole_batch)
            labels = losses.soft_labels(clean, match, settings.threshold)
            weights = clean.new_tensor([1, settings.hard_weight, settings.noisy_weight])
            each = scores.triplet(losses.soft_margins(labels, settings.margin), hardest)
            each = each * weights[losses.subsets(clean, settings.threshold)]
        return mean_over_ranks(each.mean(0), counted)

    def _inputs(self, batch: Any) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Positions in `pairs`, which of them count, and the input of each side."""
        pairs, device = self.pairs, self.device
        if "video" in pairs.features:
            rows, filler, tokens = batch["pair"], batch["filler"], None
            videos = pairs.features["video"][batch["owner"]].to(device)
        else:
            rows, filler = torch.searchsorted(pairs.ids, batch.pair.cpu()), batch.filler.cpu()
            videos, tokens = batch.clips[:, 0], batch.tokens
        if "text" in pairs.features:
            tokens = pairs.features["text"][pairs.text[rows]].to(device)
        elif tokens is None:
            tokens = self.encoders.text.tokenize(
                [pairs.texts[i] for i in pairs.text[rows].tolist()]
            )
            tokens = {name: values.to(device) for name, values in tokens.items()}
        return rows, (~filler & ~self.held_out[rows]).to(device), videos, tokens

    def _plain_losses(self, scores: Similarities) -> Tensor:
        if self.settings.loss in ("weighted_infonce", "infonce"):
            return scores.info_nce(self.settings.temperature)
        return scores.triplet(self.settings.margin)

    # Between epochs

    def validate(self, epoch: int) -> Mapping[str, float]:
        """Score the validation pairs, and split the training pairs for the next epoch."""
        splits = self.settings.loss in ("weighted_infonce", "soft_margin")
        embedded = self.embed(self.pairs) if splits or self.val is None else None
        if self.val is not None:
            check = pairs_to_score(self.val, *self.embed(self.val))
        else:
            assert embedded is not None
            check = pairs_to_score(self.pairs, *embedded, self.held_out)
        figures = {"rsum": retrieval_scores(*check[:3], text_ids=check[3])["rsum"]}
        if figures["rsum"] == 600:
            # A small validation set is soon perfect, which is no reason to stop or to go back.
            figures["rsum"] += 1e-9 * epoch
        if not self.warm:
            self.warm.fill_(on_first_rank(lambda: self._ends_warmup(epoch, *check[:3])))
        if splits and self.warm:
            assert embedded is not None
            figures |= self._split(*embedded)
        return figures

    def embed(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """(N, 2, width) of the videos and (U, 2, width) of the texts."""
        videos = embed_videos(self.model, pairs, self.encoders)
        return videos, embed_texts(self.model, pairs, self.encoders)

    def _ends_warmup(self, epoch: int, videos: Tensor, texts: Tensor, owner: Tensor) -> bool:
        """By default, as soon as recall is clearly above chance: later epochs memorise noise."""
        if self.settings.warmup_epochs is not None:
            return epoch + 1 >= self.settings.warmup_epochs
        k = max(len(videos) // 10, 1)
        recall = (match_ranks(texts, videos, torch.arange(len(texts)), owner) <= k).float().mean()
        # The captions of one video are no independent trials, so count videos.
        luck = binom.sf(round(recall.item() * len(videos)) - 1, len(videos), k / len(videos))
        return bool(luck < 0.01) or epoch + 1 >= math.ceil(self.settings.epochs / 4)

    def pair_losses(self, videos: Tensor, texts: Tensor, rows: Tensor) -> Tensor:
        """(2, len(rows)) the warm-up's loss of some pairs, against random others of them."""
        found = torch.zeros(2, len(rows), dtype=torch.float64)
        for part in torch.randperm(len(rows)).tensor_split(math.ceil(len(rows) / SCORED_TOGETHER)):
            owner, text = self.pairs.owner[rows[part]], self.pairs.text[rows[part]]
            matrix = videos[owner].transpose(0, 1) @ texts[text].permute(1, 2, 0)
            found[:, part] = self._plain_losses(
                Similarities.of_matrix(matrix, owner, text)
            ).double()
        return found

    def _split(self, videos: Tensor, texts: Tensor) -> dict[str, float]:
        rows = (~self.held_out & self.pairs.readable[self.pairs.owner]).nonzero()[:, 0]
        clean, mixtures = on_first_rank(
            lambda: posteriors(self.pair_losses(videos, texts, rows).numpy())
        )
        self.clean[:, rows] = torch.from_numpy(clean).to(self.clean)
        if None in mixtures and not self._told:
            say("The losses do not form two groups, so every pair counts as clean for now.")
            self._told = True
        subset = losses.subsets(self.clean[:, rows], self.settings.threshold)
        shares = {name: (subset == i).float().mean().item() for i, name in enumerate(SUBSETS)}
        return shares | {"separation": sum(each.separation for each in mixtures if each) / 2}

    # Keeping it

    def get_extra_state(self) -> dict[str, str]:
        return self.encoders.frozen

    def set_extra_state(self, state: Mapping[str, str]) -> None:
        check_frozen(self.encoders, state)

    def exports(self) -> Mapping[str, nn.Module]:
        return {"model": self.model}

    def close(self) -> None:
        if close := getattr(self._loader, "close", None):
            close()


def check_frozen(encoders: Encoders, digests: Mapping[str, str]) -> None:
    """A run does not hold its frozen encoders, so make sure that they are still the same."""
    for side, digest in digests.items():
        if encoders.frozen[side] != digest:
            name = getattr(encoders.settings, f"{side}_encoder")
            raise DataError(f"the weights of {name} have changed since this run was trained")


def pairs_to_score(
    pairs: Pairs, videos: Tensor, texts: Tensor, among: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The videos, texts, owners and text ids of `retrieval_scores`, with both models joined."""
    kept = pairs.readable[pairs.owner] if among is None else pairs.readable[pairs.owner] & among
    if not kept.any():
        raise DataError(f"none of the videos to score in {pairs.origin} could be decoded")
    used = pairs.readable.nonzero()[:, 0] if among is None else pairs.owner[kept].unique()
    owner, text = torch.searchsorted(used, pairs.owner[kept]), pairs.text[kept]
    return joined(videos[used]), joined(texts[text]), owner, text
