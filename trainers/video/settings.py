"""The settings of `dali-pipes train video`."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from dali_pipes.trainers.settings import Location, TrainSettings

# Starting points for the two data sets, of our own choosing.
_PRESETS: dict[str, dict[str, Any]] = {
    "ucf101": {"single_shot": True, "epochs": 400, "strides": (2, 4)},
    "kinetics": {
        "single_shot": True,
        "epochs": 200,
        "strides": (4, 8),
        "fps": 30,
        "batch_size": 64,
        "optimizer": "lars",
        "learning_rate": 1.2,
    },
}


class VideoSettings(TrainSettings):
    """Self-supervised training of a clip encoder."""

    trainer: ClassVar[str] = "video"
    presets: ClassVar[dict[str, dict[str, Any]]] = _PRESETS

    data: Location = Field(description="A folder of videos, a list or annotation file, or a tar.")
    root: Location | None = Field(None, description="The folder that a list's paths start from.")
    split: str | None = Field(None, description="The split to take from an annotation file.")
    preset: Literal["ucf101", "kinetics"] | None = Field(
        None, description="Starting values for a data set. Other settings override them."
    )
    encoder: str = Field(
        "r3d_18", description="r3d_18, r2plus1d_18, s3d, tiny, or your own as module:function."
    )
    weights: Location | None = Field(
        None, description="An encoder.pt or checkpoint.pt to start from."
    )
    projection: int = Field(128, ge=1, description="The width of the projection head's output.")
    frames: int = Field(16, ge=2, description="Frames in a clip.")
    size: int = Field(112, ge=1, description="A clip's height and width, in pixels.")
    strides: tuple[PositiveInt, PositiveInt] = Field((2, 4), description="The two speeds.")
    fps: float | None = Field(None, gt=0, description="The frame rate that strides count in.")
    single_shot: bool = Field(False, description="Keep clips within one shot. Scans the data once.")
    views: Literal["quadruple", "speed_negative", "noisy_positive", "two_views"] = Field(
        "quadruple", description="All four views, or the first three, two, or two without noise."
    )
    speed_warmup: float = Field(
        0.0, ge=0, lt=1, description="The share of epochs in which two speeds are a positive pair."
    )
    temperature: float = Field(0.1, gt=0, description="Divides the similarities.")
    hard_weight: float = Field(1.0, gt=0, description="The weight of hard negatives, such as 1.5.")
    hard_fraction: float = Field(
        0.0, ge=0, le=1, description="The share of other videos' views that are hard, such as 0.01."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.strides[0] == self.strides[1]:
            raise ValueError(f"strides must be two different speeds, got {self.strides}")
        if self.hard_fraction and self.hard_weight == 1:
            raise ValueError("hard_fraction does nothing while hard_weight is 1; set both")
        return self
