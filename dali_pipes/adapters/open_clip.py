"""`ImageTextLoader` in the place of open_clip's data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from dali_pipes import checks, presets
from dali_pipes.adapters import Adapted
from dali_pipes.loaders.images import ImageBatch, ImageTextLoader
from dali_pipes.recipe import Augment

__all__ = ["OpenClipData", "for_open_clip", "get_data"]

_UNSUPPORTED = (
    *("train_data_upsampling_factors", "dataset_resampled", "aug_cfg", "use_naflex"),
    "text_attention_mask",
)


class _Counted(Adapted):
    @property
    def num_batches(self) -> int:
        return len(self)

    @property
    def num_samples(self) -> int:
        """In an epoch, over all ranks."""
        loader = self.loader
        if loader.drop_last:
            return len(loader) * loader.batch_size * loader.world_size
        return loader.num_videos


@dataclass(frozen=True)
class OpenClipData:
    """What open_clip's loops find in `data["train"]` and `data["val"]`."""

    dataloader: Adapted

    def set_epoch(self, epoch: int) -> None:
        self.dataloader.set_epoch(epoch)


def for_open_clip(loader: ImageTextLoader) -> OpenClipData:
    """Batches as the installed open_clip takes them. The loader needs open_clip's tokenizer."""
    if len(loader.recipe.views) != 1:
        checks.refuse("the number of the loader's views", len(loader.recipe.views), "1")
    as_dict = int(version("open_clip_torch").partition(".")[0]) >= 4

    def convert(batch: ImageBatch) -> Any:
        if batch.tokens is None:
            raise ValueError("give the loader tokenizer=open_clip.get_tokenizer(model_name)")
        images, tokens = batch.images[:, 0], batch.tokens
        # Training needs one size on all ranks. In validation a stand-in would be counted twice.
        if not loader.drop_last and loader.world_size == 1 and not batch.filler.all():
            images, tokens = images[~batch.filler], tokens[~batch.filler]
        return {"image": images, "text": tokens} if as_dict else (images, tokens)

    return OpenClipData(_Counted(loader, convert))


def get_data(
    args: Any, preprocess_fns: Sequence[Any], *, tokenizer: Callable[[list[str]], Any], **rest: Any
) -> dict[str, Any]:
    """Stands in for `open_clip_train.data.get_data`, for `--train-data` and `--val-data`.

    The size, filter, mean and deviation are read from the model's own transform. Data that is not
    pairs, such as `--imagenet-val`, stays open_clip's.
    """
    from open_clip_train import data as theirs

    for name in _UNSUPPORTED:
        if getattr(args, name, None):
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} needs open_clip's own loader, or a loader and for_open_clip")
    shared = _preprocessing(preprocess_fns[1]) | {
        "tokenizer": tokenizer,
        "device": args.device,
        "seed": args.seed,
        "threads": args.workers or None,
    }
    without_pairs = type(args)(**vars(args) | {"train_data": None, "val_data": None})
    data = theirs.get_data(without_pairs, preprocess_fns, tokenizer=tokenizer, **rest)
    for name, source in {"train": args.train_data, "val": args.val_data}.items():
        if not source:
            continue
        own: dict[str, Any] = presets.clip(train=name == "train") | shared
        if name == "train":
            own["augment"] = Augment.only(area=preprocess_fns[0].transforms[0].scale)
        else:  # Only rank 0 validates.
            own |= {"rank": 0, "world_size": 1}
        if (args.csv_img_key, args.csv_caption_key) != ("filepath", "title"):
            own["columns"] = {"path": args.csv_img_key, "caption": args.csv_caption_key}
        sources = source.split("::") if "::" in source else source
        # A row is a sample, as it is for open_clip.
        data[name] = for_open_clip(
            ImageTextLoader(sources, args.batch_size, captions="each", **own)
        )
    return data


def _preprocessing(transform: Any) -> dict[str, Any]:
    steps = {type(step).__name__: step for step in transform.transforms}
    if not {"Resize", "CenterCrop", "Normalize"} <= steps.keys():
        raise ValueError(
            f"this model's images go through {', '.join(steps)}, not a resize and a centre crop; "
            "make a loader to match, and pass it to for_open_clip"
        )
    return {
        "size": tuple(steps["CenterCrop"].size),
        "interpolation": steps["Resize"].interpolation.value,
        "mean": steps["Normalize"].mean,
        "std": steps["Normalize"].std,
    }
