"""The settings of the metric that `dali-pipes select-pairs` trains."""

from typing import ClassVar

from pydantic import Field

from dali_pipes.trainers.retrieval.settings import RetrievalSettings
from dali_pipes.trainers.settings import Location, TrainSettings

_RETRIEVAL = RetrievalSettings.model_fields


class SelectionSettings(TrainSettings):
    """A pool, its labels so far, and how to learn a similarity from them."""

    trainer: ClassVar[str] = "selection"

    pool: Location = Field(description="An .npz file of features, or captioned videos.")
    labels: tuple[Location, ...] = Field((), description="Filled-in CSV files.")
    root: Location | None = Field(None, description="The folder that a list's paths start from.")
    split: str | None = Field(None, description="The split to take from an annotation file.")
    columns: str | None = Field(None, description="The role of each column of POOL.")
    encoding: str | None = Field(None, description="Of the label files, if it is not UTF-8.")
    video_encoder: str = Field(
        _RETRIEVAL["video_encoder"].default, description="An image model, for a pool of videos."
    )
    text_encoder: str = Field(
        _RETRIEVAL["text_encoder"].default, description="A text model, for their captions."
    )
    frames: int = Field(_RETRIEVAL["frames"].default, ge=1, description="Frames of each video.")
    width: int = Field(64, ge=1, description="Of the space that the modalities share.")
    penalty: float = Field(0.3, ge=0, description="Holds the metric near where it started.")

    epochs: int = Field(60, ge=1, description="Passes over the labels.")
    batch_size: int = Field(16384, ge=1, description="Labelled pairs in a step, on each rank.")
    learning_rate: float | None = Field(0.003, gt=0, description="The peak rate.")
    weight_decay: float | None = Field(0, ge=0, description="The optimizer's; see --penalty.")
    scale_rate: bool = Field(False, description="Scale the rate with the whole batch.")
