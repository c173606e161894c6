"""Hugging Face's `Trainer`, taking loaders where it takes datasets."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map_only

from dali_pipes import checks
from dali_pipes.adapters import Adapted, in_layout
from dali_pipes.loaders.pair import VideoPairLoader
from dali_pipes.sources.catalog import NO_LABEL

_STATE_KEY = "dali_pipes"


def video_inputs(batch: Any, layout: str) -> dict[str, torch.Tensor]:
    """What the video classifiers of transformers take. Filler gets the label that losses ignore."""
    if len(batch.views) > 1:
        checks.refuse("views", batch.views, "one view, unless the Trainer is given `to_inputs`")
    inputs = {"pixel_values": in_layout(batch.clips[:, 0], layout, "TCHW")}
    if batch.label is not None:
        inputs["labels"] = batch.label.clone()
        inputs["labels"][batch.filler] = NO_LABEL
    return inputs


class _Position(transformers.TrainerCallback):
    """Keeps the loader's state in trainer_state.json, so that it is saved with each checkpoint."""

    def __init__(self, loader: VideoPairLoader) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = state.stateful_callbacks.get(_STATE_KEY)
        if saved and not args.ignore_data_skip:
            self._loader.load_state_dict(saved)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[_STATE_KEY] = self._loader.state_dict()


class Trainer(transformers.Trainer):
    """`train_dataset`, `eval_dataset` and `predict`'s argument may be loaders.

    Args:
        to_inputs: Turns a batch into the model's keyword arguments. By default these are
            `pixel_values` (B, T, C, H, W) and `labels`, or the dict that the loader's `transform`
            has made.
    """

    def __init__(
        self, *args: Any, to_inputs: Callable[[Any], Mapping[str, Any]] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._to_inputs = to_inputs
        self._filler: torch.Tensor | None = None  # of the latest batch
        if isinstance(self.train_dataset, VideoPairLoader):
            self.add_callback(_Position(self.train_dataset))

    def _adapt(self, source: Any) -> Adapted | None:
        if not isinstance(source, VideoPairLoader):
            return None

        def convert(batch: Any) -> Mapping[str, Any]:
            self._filler = getattr(batch, "filler", None)
            if self._to_inputs:
                return self._to_inputs(batch)
            return (
                batch if isinstance(batch, Mapping) else video_inputs(batch, source.output.layout)
            )

        return Adapted(source, convert)

    def get_train_dataloader(self) -> Any:
        return self._adapt(self.train_dataset) or super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given: Any = self.eval_dataset
        if eval_dataset is not None:
            given = given[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self._adapt(given) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._adapt(test_dataset) or super().get_test_dataloader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Adapted):
            return dataloader  # `_Position` has moved it already
        return super().get_resumed_dataloader(dataloader, num_batches)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Leaves filler out of what the evaluation loop gathers next."""
        filler, self._filler = self._filler, None
        if filler is not None and isinstance(self.callback_handler.eval_dataloader, Adapted):
            gather = self.accelerator.gather
            keep = ~gather(filler.to(self.args.device))

            def without_filler(rows: torch.Tensor) -> torch.Tensor:
                return rows[keep] if len(rows) == len(keep) else rows

            self.gather_function = lambda each: tree_map_only(
                torch.Tensor, without_filler, gather(each)
            )
        return super().prediction_step(*args, **kwargs)
