"""Settings, from flags or a TOML file. This module must stay quick to import: no torch."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from dali_pipes.errors import DataError

VERSION = 1

# Absolute, so that a run is the same run from any working folder. Links are kept, so that data
# can move behind one.
Location = Annotated[Path, AfterValidator(lambda path: Path(os.path.abspath(path.expanduser())))]


class Settings(BaseModel):
    """Checked values, each of which is also a flag. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where the model runs.")
    precision: Literal["auto", "bf16", "float32"] = Field(
        "auto", description="auto is bf16 on a GPU that has it, and float32 elsewhere."
    )
    threads: int | None = Field(None, ge=1, description="The loader's threads on each rank.")
    index: Location | None = Field(None, description="The folder that keeps the loader's index.")

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("this is not a true-or-false setting")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check `values`; the ValueError is one line that names each wrong one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ValueError("; ".join(cls._explain(fault) for fault in error.errors())) from None

    def plain(self) -> dict[str, Any]:
        """The values as strings, numbers and lists. TOML has no None, so unset ones are absent."""
        return self.model_dump(mode="json", exclude_none=True)

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        if not fault["loc"]:
            return fault["msg"].removeprefix("Value error, ")
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            return f"unknown setting {name!r}" + (f" (did you mean {close[0]!r}?)" if close else "")
        if fault["type"] == "missing" and len(fault["loc"]) == 1:
            return f"the setting {name!r} is required"
        return f"{name}: {fault['msg'].removeprefix('Value error, ')}, got {fault['input']!r}"


class TrainSettings(Settings):
    """What the loop reads. A trainer adds its own fields, and may restate these."""

    trainer: ClassVar[str] = "custom"
    """The package under `dali_pipes.trainers` whose `commands` evaluate and embed this run."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """Named starting values, for a trainer with a `preset` field."""
    may_change: ClassVar[frozenset[str]] = frozenset(
        {"device", "threads", "index", "checkpoint_seconds", "log_steps"}
    )
    """Fields that may differ when a run resumes."""

    epochs: int = Field(100, ge=1, description="Passes over the data.")
    batch_size: int = Field(32, ge=1, description="Samples in a step, on each rank.")
    chunk_size: int | None = Field(
        None, ge=1, description="Gradient caching: the most rows in the model at once."
    )
    optimizer: Literal["adamw", "sgd", "lars", "lamb"] = Field(
        "adamw", description="lars and lamb suit batches of thousands."
    )
    learning_rate: float | None = Field(
        None, gt=0, description="The peak rate at a batch of 256. By default, the optimizer's."
    )
    scale_rate: bool = Field(True, description="Scale the rate with the whole batch.")
    weight_decay: float | None = Field(None, ge=0, description="By default, the optimizer's.")
    warmup: float = Field(0.05, ge=0, lt=1, description="The share of the run with a rising rate.")
    clip_gradient: float | None = Field(None, gt=0, description="The largest gradient norm.")
    seed: int = Field(0, ge=0, lt=2**63, description="Decides the weights, order and augmentation.")
    checkpoint_seconds: float = Field(300, ge=0, description="The time between checkpoints.")
    log_steps: int = Field(10, ge=1, description="Steps between lines of the metrics file.")

    @classmethod
    def load(cls, file: Path | None = None, **given: Any) -> Self:
        """Defaults, then the preset, then the TOML `file`, then `given`: the last one wins."""
        values: dict[str, Any] = {}
        if file is not None:
            trainer, values = read_settings(file)
            if trainer not in (None, cls.trainer):
                raise DataError(f"{file} is for the {trainer} trainer, not for {cls.trainer}")
        values |= given
        try:
            return cls.parse(cls.presets.get(str(values.get("preset")), {}) | values)
        except ValueError as error:
            if file is None:
                raise
            raise ValueError(f"{error} (settings from {file} and the flags)") from None

    def to_toml(self) -> str:
        """A file that `load` turns back into these settings."""
        import tomli_w

        return tomli_w.dumps({"version": VERSION, "trainer": self.trainer} | self.plain())


def read_settings(file: Path) -> tuple[str | None, dict[str, Any]]:
    """The trainer that a TOML file names, if any, and its other values."""
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DataError(f"{file} is not a TOML file: {error}") from None
    if (version := values.pop("version", VERSION)) != VERSION:
        raise DataError(f"{file} has version {version!r}; this release reads version {VERSION}")
    return values.pop("trainer", None), values


class EmbedSettings(Settings):
    """The flags of `dali-pipes embed`."""

    root: Location | None = Field(None, description="The folder that a list's paths start from.")
    split: str | None = Field(None, description="The split to take from an annotation file.")
    classes: Location | None = Field(None, description="A file of class names, in label order.")
    columns: str | None = Field(None, description="A table's columns, as caption=text_en.")
    encoding: str | None = Field(None, description="Of a list, if it is not UTF-8.")
    texts: bool = Field(False, description="For embed with an image run: DATA is lines of text.")
    clips: int = Field(10, ge=1, description="Clips averaged for each video.")
    crops: Literal[1, 3] = Field(1, description="Crops of each clip.")
    batch_size: int = Field(8, ge=1, description="Samples at once, on each rank.")


class EvaluateSettings(EmbedSettings):
    """The flags of `dali-pipes evaluate`."""

    train: Location | None = Field(None, description="Labelled data to fit on.")
    test: Location = Field(description="Data to score.")
    split: str | None = Field(None, description="The split to take from --test.")
    train_split: str | None = Field(None, description="The split to take from --train.")
    probe_c: float = Field(1.0, gt=0, description="The linear probe's inverse regularisation.")
    task: Literal["auto", "classification", "regression"] = Field(
        "auto", description="Of an image run's head. auto is regression if a target has a fraction."
    )
    gallery: int = Field(10, ge=2, description="Candidates for each query of a multilingual run.")
    finetune_epochs: int = Field(0, ge=0, description="Also fine-tune the whole encoder.")
    finetune_batch_size: int = Field(32, ge=2, description="Videos in a step, on each rank.")
    finetune_learning_rate: float = Field(1e-3, gt=0, description="AdamW's, at a batch of 256.")
    finetune_flip: bool = Field(True, description="Turn off if classes tell left from right.")
