"""The settings of `dali-pipes train retrieval`."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from dali_pipes.trainers.settings import EmbedSettings, Location, TrainSettings

MACHINE = {"device", "precision", "threads", "index"}
READING = {"root", "split", "columns", "encoding"}
Loss = Literal["weighted_infonce", "soft_margin", "infonce", "triplet"]


class RetrievalSettings(TrainSettings):
    """Two video-text models that tell each other which pairs to trust."""

    trainer: ClassVar[str] = "retrieval"
    may_change: ClassVar[frozenset[str]] = TrainSettings.may_change | {"cache", "shown"}

    data: Location = Field(description="Captioned videos, or an .npz file of features.")
    root: Location | None = Field(None, description="The folder that a list's paths start from.")
    split: str | None = Field(None, description="The split to take from an annotation file.")
    columns: str | None = Field(None, description="Each column's role, as path,caption.")
    encoding: str | None = Field(None, description="The lists' encoding, if it is not UTF-8.")
    val: Location | None = Field(None, description="Validation pairs. By default, held-out ones.")
    val_split: str | None = Field(None, description="The split of --val, or of DATA, to take.")
    val_root: Location | None = Field(None, description="The root of --val. By default, --root.")
    hold_out: float = Field(
        0.1, gt=0, lt=1, description="Else, the share of videos to validate on; 1,000 at most."
    )

    video_encoder: str = Field(
        "facebook/dinov2-small",
        description="A timm or transformers image model; r3d_18, r2plus1d_18, s3d or tiny; "
        "or your own as module:function.",
    )
    text_encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="A transformers model, words, or your own as module:function.",
    )
    weights: Location | None = Field(None, description="A clip encoder's, from `train video`.")
    pooling: Literal["mean", "max", "sequence", "none"] = Field(
        "mean", description="Over frames. sequence learns their order; none: it takes whole clips."
    )
    finetune: Literal["none", "video", "text", "both"] = Field(
        "none", description="The encoders to train. Frozen ones run once, and are cached."
    )
    encoder_rate: float | None = Field(
        None, gt=0, description="Their share of the learning rate: 0.002, or 1 if untrained."
    )
    frames: int = Field(8, ge=1, description="Frames of each video.")
    stride: int | None = Field(None, ge=1, description="By default, frames span the whole video.")
    size: int | None = Field(None, ge=1, description="In pixels. By default, the encoder's own.")
    max_tokens: int = Field(64, ge=1, description="Longer captions are cut.")
    cache: Location | None = Field(None, description="The folder that keeps frozen features.")
    width: int = Field(128, ge=1, description="Of each model's embeddings.")
    dropout: float = Field(0.6, ge=0, lt=1, description="Of features. It slows memorising.")

    loss: Loss = Field(
        "weighted_infonce", description="The first two survive wrong captions; the others compare."
    )
    temperature: float = Field(0.1, gt=0, description="InfoNCE's.")
    margin: float = Field(0.2, gt=0, description="The triplet losses'.")
    negatives: Literal["hardest", "all"] = Field(
        "hardest", description="Those that a triplet loss uses after the warm-up."
    )
    warmup_epochs: int | None = Field(
        None, ge=1, description="Epochs that trust every pair. By default, until recall shows."
    )
    threshold: float = Field(0.5, gt=0, lt=1, description="The posterior that makes a pair clean.")
    hard_weight: float = Field(1.0, ge=0, description="soft_margin: the weight of hard pairs.")
    noisy_weight: float = Field(0.0, ge=0, description="soft_margin: the weight of noisy pairs.")
    patience: int = Field(8, ge=1, description="Stop after this many epochs with no better rsum.")
    shown: int = Field(200, ge=0, le=5000, description="Pairs on the page of suspects.")

    epochs: int = Field(20, ge=1, description="Passes over the pairs, at most.")
    batch_size: int = Field(128, ge=2, description="Pairs in a step, on each rank.")
    learning_rate: float | None = Field(0.015, gt=0, description="The peak, at a batch of 256.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.from_arrays and self.finetune != "none":
            raise ValueError(f"{self.data} holds features, so there is no encoder to fine-tune")
        if self.val is not None and self.from_arrays != is_arrays(self.val):
            raise ValueError("data and val must both be .npz files of features, or neither")
        if (self.warmup_epochs or 0) >= self.epochs:
            raise ValueError(f"warmup_epochs must be below {self.epochs}; got {self.warmup_epochs}")
        return self

    @property
    def from_arrays(self) -> bool:
        """Whether the data is features, so that the run has no encoders."""
        return is_arrays(self.data)

    def trains(self, side: str) -> bool:
        """Whether the "video" or the "text" encoder is trained."""
        return self.finetune in (side, "both")


def is_arrays(source: Location) -> bool:
    """Whether a source is a file of features."""
    return source.suffix.lower() == ".npz"


def typed_flags(asked: EmbedSettings) -> dict[str, Any]:
    """The flags that were given, of which those for clips, classes and probes are refused."""
    if unused := sorted(asked.model_fields_set - MACHINE - READING - {"test"}):
        raise ValueError(f"--{unused[0].replace('_', '-')} does not apply to this kind of run")
    return asked.model_dump(include=asked.model_fields_set - {"test"})
