"""open_clip's real trainer, fed by `ImageTextLoader`."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from dali_pipes.adapters.open_clip import for_open_clip, get_data
from dali_pipes.loaders.images import ImageTextLoader

open_clip = pytest.importorskip("open_clip")
trainer = pytest.importorskip("open_clip_train.main")
EXAMPLE = Path(__file__).parents[1] / "examples" / "open_clip_loop.py"
COLOURS = ("red", "green", "blue", "yellow", "white", "black", "purple", "cyan")
TINY = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 24, "patch_size": 12, "width": 32, "head_width": 16, "layers": 1},
    "text_cfg": {"context_length": 12, "width": 16, "heads": 2, "layers": 1},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("open_clip")
    for split, count in {"train": 64, "val": 21}.items():
        lines = []
        for number in range(count):
            colour, path = COLOURS[number % len(COLOURS)], folder / f"{split}{number}.png"
            picture = Image.new("RGB", (32, 32), colour)
            picture.paste("grey", (number % 24, 4, number % 24 + 6, 12))
            picture.save(path)
            lines.append(f"{path}\t{colour}\n")
        (folder / f"{split}.tsv").write_text("filepath\ttitle\n" + "".join(lines))
    (folder / "tiny-shapes.json").write_text(json.dumps(TINY))
    open_clip.add_model_config(folder / "tiny-shapes.json")
    return folder


def test_its_trainer_learns_and_scores_as_with_its_own_loader(folder, tmp_path, monkeypatch):
    shared = f"--model tiny-shapes --val-data {folder}/val.tsv --logs {tmp_path} --batch-size 16"
    shared += " --workers 0 --precision fp32 --device cpu"
    training = f"--train-data {folder}/train.tsv --epochs 8 --lr 0.002 --warmup 8 --val-frequency 4"
    theirs = trainer.get_data
    monkeypatch.setattr(trainer, "get_data", theirs)
    monkeypatch.setattr(
        sys, "argv", f"x {shared} {training} --name ours --save-frequency 0".split()
    )
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert trainer.get_data is get_data

    def results(name):
        lines = (tmp_path / name / "checkpoints" / "results.jsonl").read_text().splitlines()
        return json.loads(lines[-1])

    ours = results("ours")
    assert ours["num_samples"] == 21 and ours["clip_val_loss"] < 1.5  # by chance, 2.5
    trainer.get_data = theirs
    trainer.main(f"{shared} --name theirs --resume {tmp_path}/ours/checkpoints/epoch_8.pt".split())
    assert ours["clip_val_loss"] == pytest.approx(results("theirs")["clip_val_loss"], rel=0.02)


def test_epochs_counts_and_pixels(folder):
    tokenizer = open_clip.get_tokenizer("tiny-shapes")
    how = {
        "size": 24,
        "tokenizer": tokenizer,
        "augment": None,
        "mean": 0,
        "std": 1,
        "device": "cpu",
    }
    loader = ImageTextLoader(folder / "val.tsv", 5, interpolation="bicubic", **how)
    data, epochs = for_open_clip(loader), []
    assert (data.dataloader.num_batches, data.dataloader.num_samples) == (4, 20)
    for epoch in (0, 1, 0):
        data.set_epoch(epoch)
        batch = next(iter(data.dataloader))
        epochs.append(tuple(batch.values()) if isinstance(batch, dict) else batch)
    assert torch.equal(epochs[0][1], epochs[2][1]) and not torch.equal(epochs[0][1], epochs[1][1])
    transform = open_clip.image_transform(24, False, (0, 0, 0), (1, 1, 1))
    for image, tokens, row in zip(*epochs[0], next(iter(loader)).image, strict=True):
        assert (image - transform(Image.open(loader.paths[row]))).abs().mean() < 1 / 255
        assert torch.equal(tokens, tokenizer(loader.captions[row][0])[0])
