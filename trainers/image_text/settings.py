"""The settings of `dali-pipes train image-text`, and those that `multilingual` shares."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from dali_pipes.trainers.settings import Location, TrainSettings


class CaptionSettings(TrainSettings):
    """Captioned images, and the encoder of the images."""

    data: tuple[Location, ...] = Field(min_length=1, description="Caption files, a folder or tars.")
    root: Location | None = Field(None, description="The folder of the images.")
    split: str | None = Field(None, description="The split to take from an annotation file.")
    columns: str | None = Field(None, description="A table's columns, as caption=text_en.")
    encoding: str | None = Field(None, description="Of the caption files, if it is not UTF-8.")
    val: Location | None = Field(None, description="Held-out data, which picks the best epoch.")
    val_split: str | None = Field(None, description="The split of --val, or else of the data.")
    image_encoder: str = Field(
        "facebook/dinov2-small",
        description="A timm or transformers model, a folder with one, or module:function.",
    )
    size: int | None = Field(None, ge=1, description="In pixels. By default, the encoder's.")
    max_tokens: int = Field(64, ge=2, description="Longer captions are cut.")
    dropout: float = Field(0.5, ge=0, lt=1, description="Of the encoders' features.")

    @field_validator("data", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else (value,)


class ImageTextSettings(CaptionSettings):
    """Two towers, trained with InfoNCE or CN-InfoNCE."""

    trainer: ClassVar[str] = "image_text"

    text_encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="A transformers model, a folder with one, words, or module:function.",
    )
    loss: Literal["infonce", "cn-infonce"] = Field(
        "cn-infonce", description="cn-infonce adds the negatives' centre as one more negative."
    )
    pairs: Literal["captions", "views"] = Field(
        "captions", description="views pairs two augmentations of an image, and tunes its encoder."
    )
    tune: Literal["heads", "image", "text", "both"] = Field(
        "heads", description="Which encoders train. Frozen ones run once, and are cached."
    )
    encoder_rate: float = Field(0.02, gt=0, description="Tuned encoders' share of the rate.")
    projection: int = Field(256, ge=1, description="The width of the shared space.")
    temperature: float = Field(0.07, gt=0, description="Where the temperature starts.")
    learn_temperature: bool = Field(True, description="Train the temperature too.")
    rotate: float = Field(15, ge=0, le=180, description="With --pairs views: degrees either way.")
    pixel_noise: float = Field(0.02, ge=0, le=1, description="With --pairs views: its deviation.")
    epochs: int = Field(30, ge=1, description="Passes over the images, with one caption each.")
    batch_size: int = Field(128, ge=1, description="Images in a step, on each rank.")

    @property
    def tuned(self) -> set[str]:
        """Of "image" and "text", those whose encoder trains."""
        if self.pairs == "views":
            return {"image"}
        return {side for side in ("image", "text") if self.tune in (side, "both")}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.pairs == "views" and (self.val or self.val_split or self.tune in ("text", "both")):
            raise ValueError("pairs='views' uses no captions; leave out val, val_split and tune")
        return self
