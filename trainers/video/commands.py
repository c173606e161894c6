"""`evaluate` and `embed` for a video run."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from dali_pipes import DataError, VideoPairLoader
from dali_pipes.trainers.distributed import join_ranks, on_first_rank, rank
from dali_pipes.trainers.logs import say
from dali_pipes.trainers.loop import fit
from dali_pipes.trainers.probes import Labelled, linear_probe, neighbour_recall, top_k
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.settings import EmbedSettings, EvaluateSettings
from dali_pipes.trainers.video.data import average_over_clips, evaluation_loader
from dali_pipes.trainers.video.encoders import build_encoder, encoder_weights
from dali_pipes.trainers.video.finetune import FineTune, FineTuneSettings
from dali_pipes.trainers.video.settings import VideoSettings


def load_encoder(run: Run) -> tuple[nn.Module, VideoSettings, int]:
    """A run's latest encoder on the CPU in eval mode, its settings, and the steps it has had."""
    checkpoint: dict[str, Any] = on_first_rank(lambda: run.read_checkpoint() | {"optimizer": None})
    settings, position = VideoSettings.parse(checkpoint["settings"]), checkpoint["position"]
    if position["epoch"] + position["epoch_ended"] < settings.epochs:
        say(f"{run.folder} has not finished; using its weights from step {position['step']}.")
    encoder = build_encoder(settings.encoder)
    try:
        encoder.load_state_dict(encoder_weights(checkpoint))
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{settings.encoder} has changed since {run.folder}: {cause}") from None
    return encoder.eval(), settings, position["step"]


def embed(run: Run, data: Path, asked: EmbedSettings) -> dict[str, NDArray[Any]]:
    """`features` (N, D), `paths`, the `skipped` paths, and any `labels` and `classes`."""
    device = join_ranks(asked.device)
    encoder, trained, _ = load_encoder(run)
    loader = evaluation_loader(data, trained, asked, device)
    video, features = average_over_clips(encoder.to(device), loader, asked.precision)
    paths = np.array(loader.paths, dtype=str)
    # Damage that another rank met shows only as a missing row.
    skipped = np.union1d(np.array(list(loader.skipped), dtype=str), np.delete(paths, video.numpy()))
    arrays = {"features": features.numpy(), "paths": paths[video.numpy()], "skipped": skipped}
    if loader.labels is not None:
        arrays["labels"] = loader.labels[video].numpy()
    if loader.classes is not None:
        arrays["classes"] = np.array(loader.classes, dtype=str)
    return arrays


def evaluate(run: Run, asked: EvaluateSettings) -> dict[str, Any]:
    """The linear probe, retrieval and, if asked for, fine-tuning. Rank 0 has the scores."""
    device = join_ranks(asked.device)
    encoder, trained, steps = load_encoder(run)
    train, test = open_splits(trained, asked)
    shared = len(set(_real_paths(train)) & set(_real_paths(test)))
    if shared and asked.finetune_epochs:
        raise DataError(
            f"{shared} videos are in both --train and --test; fine-tuning would see them"
        )
    if shared:
        say(f"{shared} test videos are also in --train. Each is left out of its own scoring.")

    encoder.to(device)
    frozen = [labelled_outputs(encoder, loader, asked.precision) for loader in (train, test)]
    scores: dict[str, Any] = {
        "steps": steps,
        "train_videos": len(frozen[0].labels),
        "test_videos": len(frozen[1].labels),
    }
    if asked.finetune_epochs:
        settings = _finetune_settings(trained, asked, steps)
        classes = int(max(_labels(loader).max() for loader in (train, test))) + 1
        method = partial(FineTune, encoder=encoder, classes=classes)
        model = fit(method, settings, run.folder / f"finetune-{_name(settings)}").model
        guessed = labelled_outputs(lambda x: model(x).float().softmax(1), test, asked.precision)
        scores["finetune"] = top_k(guessed.features, guessed.labels)
    # Last, and with no rank waiting: on a large set it can outlast a collective's time limit.
    if rank() == 0:
        scores["linear_probe"] = linear_probe(*frozen, c=asked.probe_c)
        scores["retrieval"] = neighbour_recall(*frozen)
    return scores


def open_splits(
    trained: VideoSettings, asked: EvaluateSettings
) -> tuple[VideoPairLoader, VideoPairLoader]:
    """The loaders of --train and --test, both numbered by the training split's classes."""
    if asked.train is None:
        raise ValueError("a video run is evaluated with labelled data: give --train too")
    device = join_ranks(asked.device)
    train = evaluation_loader(asked.train, trained, asked, device, split=asked.train_split)
    test = evaluation_loader(asked.test, trained, asked, device, classes=train.classes)
    for source, loader in ((asked.train, train), (asked.test, test)):
        if loader.labels is None or (loader.labels < 0).all():
            raise DataError(f"{source} has no labels; use class folders or a list with labels")
        if loader.labels.ndim > 1:
            raise DataError(f"{source} has several labels for a video; evaluation takes one")
    if train.classes is None and test.classes is not None:
        raise DataError(
            f"{asked.train} numbers its classes and {asked.test} names them; "
            "give --classes, a file of the names in label order"
        )
    return train, test


def labelled_outputs(
    model: Callable[[Tensor], Tensor], loader: VideoPairLoader, precision: str = "auto"
) -> Labelled:
    """The mean output over clips for each video that has a label."""
    video, outputs = (tensor.numpy() for tensor in average_over_clips(model, loader, precision))
    labels = _labels(loader)[video]
    known = labels >= 0
    return Labelled(outputs[known], labels[known], np.array(_real_paths(loader))[video][known])


def _labels(loader: VideoPairLoader) -> NDArray[np.int64]:
    assert loader.labels is not None  # `open_splits` refuses unlabelled data
    return loader.labels.numpy()


def _real_paths(loader: VideoPairLoader) -> list[str]:
    """Splits are often folders of links to the same files."""
    return [str(path.resolve()) for path in loader.paths]


def _finetune_settings(
    trained: VideoSettings, asked: EvaluateSettings, steps: int
) -> FineTuneSettings:
    return FineTuneSettings.parse(
        trained.model_dump(include={"encoder", "frames", "size", "strides", "fps", "seed"})
        | asked.model_dump(include={"root", "classes", "device", "precision", "threads"})
        | {
            "data": asked.train,
            "split": asked.train_split,
            "index": asked.index or trained.index,
            "epochs": asked.finetune_epochs,
            "batch_size": asked.finetune_batch_size,
            "learning_rate": asked.finetune_learning_rate,
            "flip": asked.finetune_flip,
            "pretrained_steps": steps,
        }
    )


def _name(settings: FineTuneSettings) -> str:
    """The same evaluation finds its folder again, and resumes; another gets a new one."""
    fixed = {
        key: value for key, value in settings.plain().items() if key not in settings.may_change
    }
    return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:8]
