"""Train, evaluate and embed, through the commands and the real loader.

Run as a script, this file is a process that runs the commands given to it as JSON.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

from dali_pipes import DataError, VideoPairLoader, presets
from dali_pipes.cli.train import embed, evaluate, train
from dali_pipes.trainers import fit
from dali_pipes.trainers.logs import read_metrics
from dali_pipes.trainers.motion import CLASSES, DIRECTIONS, write_motion_videos
from dali_pipes.trainers.run import Run
from dali_pipes.trainers.step import Step
from dali_pipes.trainers.video.encoders import TinyEncoder, build_encoder, feature_width
from dali_pipes.trainers.video.method import VideoContrast
from dali_pipes.trainers.video.settings import VideoSettings

CPU = torch.device("cpu")
APP = typer.Typer()
APP.add_typer(train, name="train")
APP.command()(evaluate)
APP.command()(embed)

SMALL = [
    "--frames",
    "4",
    "--size",
    "16",
    "--strides",
    "1",
    "2",
    "--batch-size",
    "4",
    "--threads",
    "1",
    "--device",
    "cpu",
]
QUICK = ["--clips", "2", "--threads", "1", "--device", "cpu"]
OWN_ENCODER = """
import os, torch

class Encoder(torch.nn.Sequential):
    steps = 0

    def forward(self, clips):
        self.steps += self.training
        if self.steps == int(os.environ.get("DIE_AT_STEP", -1)):
            os.kill(os.getpid(), 9)
        return super().forward(clips).mean((2, 3, 4))

def build():
    return Encoder(torch.nn.Conv3d(3, 8, 3), torch.nn.BatchNorm3d(8), torch.nn.Dropout(0.2))
"""


def command(*arguments):
    APP([str(argument) for argument in arguments], standalone_mode=False)


def script(*commands):
    return [__file__, json.dumps(commands, default=str)]


def last_scores(run):
    return json.loads((run / "evaluations.jsonl").read_text().splitlines()[-1])["scores"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("motion")
    write_motion_videos(folder / "train", 21, frames=12)
    write_motion_videos(folder / "test", 10, frames=12, seed=1)
    # Numbered on its own, this split would give every class but the first a wrong label.
    shutil.rmtree(folder / "test" / CLASSES[0])
    return folder


def training(data, out, *more):
    return [
        "train",
        "video",
        data / "train",
        "--out",
        out,
        "--index",
        data / "index",
        *SMALL,
        *more,
    ]


@pytest.fixture(scope="module")
def run(data):
    command(*training(data, data / "run", "--encoder", "tiny", "--epochs", 2))
    return data / "run"


def test_generated_videos_move_as_their_captions_say(tmp_path):
    videos = {video.path: video for video in write_motion_videos(tmp_path / "v", 15, frames=5)}
    recipe = {"frames": 5, "size": 32, "index": tmp_path, **presets.evaluation(1, stride=1)}
    with VideoPairLoader(tmp_path / "v", 15, device="cpu", **recipe) as loader:
        clips = next(iter(loader)).clips[:, 0].mean(1)
    for path, clip in zip(loader.paths, clips, strict=True):
        change = torch.fft.fft2(clip.diff(dim=0))
        peak = torch.fft.ifft2(change[3] * change[0].conj()).real.argmax().item()
        down, right = ((place + 16) % 32 - 16 for place in divmod(peak, 32))
        angle = round(np.degrees(np.arctan2(-down, right)) / 45) * 45 % 360
        assert (angle, path.parent.name) == DIRECTIONS[videos[path].caption.split(" moving ")[1]]


def test_embed_gives_the_exported_encoders_mean_over_clips(data, run, tmp_path):
    shutil.copytree(data / "test", tmp_path / "v")
    (tmp_path / "v" / "up" / "broken.mp4").write_text("<html>")
    with pytest.warns(UserWarning, match="broken.mp4"):
        command("embed", run, tmp_path / "v", "--out", tmp_path / "f.npz", "--crops", 3, *QUICK)
    saved = np.load(tmp_path / "f.npz")

    encoder = TinyEncoder().eval()
    encoder.load_state_dict(torch.load(run / "encoder.pt", weights_only=True))
    recipe = {"frames": 4, "size": 16, "index": tmp_path, **presets.evaluation(2, 3, stride=1)}
    with VideoPairLoader(list(saved["paths"]), 1, device="cpu", **recipe) as loader:
        expected = torch.stack([encoder(batch.clips[0]).mean(0) for batch in loader])
    np.testing.assert_allclose(saved["features"], expected.detach(), atol=1e-5)
    assert list(saved["classes"][saved["labels"]]) == [Path(p).parent.name for p in saved["paths"]]
    assert [Path(path).name for path in saved["skipped"]] == ["broken.mp4"]
    assert saved["version"] == 1 and len(saved["paths"]) == 8


def test_the_test_split_takes_the_training_splits_classes(data, run, tmp_path):
    # Copies, so each test video's nearest neighbour is its original.
    shutil.copytree(data / "train" / "up", tmp_path / "up")
    command("evaluate", run, "--train", data / "train", "--test", tmp_path, *QUICK)
    scores = last_scores(run)
    assert (scores["train_videos"], scores["test_videos"], scores["retrieval"]["R@1"]) == (
        21,
        4,
        100,
    )


def test_fine_tuning_learns_and_leaves_the_run_alone(data, run, tmp_path):
    shutil.copytree(data / "train", tmp_path / "copy")
    arguments = ["evaluate", run, "--train", data / "train", "--test", tmp_path / "copy", *QUICK]
    tuning = ["--finetune-epochs", 40, "--finetune-learning-rate", 0.1]
    before = (run / "checkpoint.pt").read_bytes()
    command(*arguments, *tuning)
    first = last_scores(run)
    assert first["finetune"]["top1"] > 60 and first["finetune"]["top5"] == 100
    command(*arguments, *tuning)
    assert last_scores(run) == first and len(list(run.glob("finetune-*"))) == 1
    assert (run / "checkpoint.pt").read_bytes() == before


def test_evaluation_refuses_what_it_cannot_score(data, run, tmp_path):
    videos = sorted((data / "train").rglob("*.mp4"))
    (tmp_path / "numbers.txt").write_text("".join(f"{v} {n % 2}\n" for n, v in enumerate(videos)))
    for arguments, message in [
        (
            [data / "train", "--test", data / "train", "--finetune-epochs", 1],
            "21 videos are in both",
        ),
        ([data / "train", "--test", data / "test" / "up"], "has no labels"),
        ([tmp_path / "numbers.txt", "--test", data / "test"], "give --classes"),
        ([data / "test", "--test", data / "train"], f"{CLASSES[0]}.* not among"),
    ]:
        with pytest.raises(DataError, match=message):
            command("evaluate", run, *QUICK, "--train", *arguments)
    with pytest.raises(DataError, match="is not a run"):
        command("evaluate", tmp_path, "--test", data / "test")


def test_saved_settings_repeat_a_run_and_changed_data_is_refused(data, run, tmp_path):
    shutil.copytree(data / "train", tmp_path / "v")
    again = ["train", "video", tmp_path / "v", "--config", run / "settings.toml"]
    command(*again, "--out", tmp_path / "run")
    torch.testing.assert_close(Run(tmp_path / "run").weights(), Run(run).weights(), atol=0, rtol=0)
    shutil.rmtree(tmp_path / "v" / "up")
    with pytest.raises(DataError, match="number of files"):
        command(*again, "--out", tmp_path / "run")


def test_the_warm_up_pairs_two_speeds_and_a_small_folder_is_one_batch(run):
    steps = []

    class Watched(VideoContrast):
        def loss(self, batch, encode):
            stride = batch.frame_index.diff()[..., 0]
            same = (stride == stride[:, :1]).all(0)
            steps.append((len(stride), same.tolist(), (batch.noise_weight > 0).all(0).tolist()))
            return super().loss(batch, encode)

    changes = {"epochs": 5, "speed_warmup": 0.4, "batch_size": 64}
    fit(Watched, VideoSettings.load(run / "settings.toml", chunk_size=32, **changes))
    warm_up = (21, [True, False], [False, False])
    quadruple = (21, [True, True, False, False], [False, True, False, True])
    assert steps == [warm_up] * 2 + [quadruple] * 3


def test_bf16_gradients_are_near_those_of_float32(run):
    method = VideoContrast(VideoSettings.load(run / "settings.toml"), CPU)
    with method.loader(0) as loader:
        batch = next(iter(loader))
    gradients = []
    for precision in ("float32", "bf16"):
        Step(method, CPU, precision, None)(batch)
        gradients.append(torch.cat([p.grad.flatten() for p in method.parameters()]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.5 * gradients[0].norm()


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(data, tmp_path, monkeypatch):
    (tmp_path / "own_encoder.py").write_text(OWN_ENCODER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    own = ["--encoder", "own_encoder:build", "--epochs", 3, "--speed-warmup", 0.34]
    killed = training(data, "killed", *own, "--checkpoint-seconds", 0)
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    environment = os.environ | threads | {"DIE_AT_STEP": "8"}
    process = subprocess.run([sys.executable, *script(killed)], env=environment, timeout=300)
    assert process.returncode == -signal.SIGKILL
    assert Run("killed").read_checkpoint()["position"]["step"] == 7
    command(*killed)
    command(*training(data, "unbroken", *own))
    torch.testing.assert_close(Run("killed").weights(), Run("unbroken").weights(), atol=0, rtol=0)


def test_all_three_commands_under_torchrun(data, run, tmp_path):
    from tests.test_trainers_loop import TORCHRUN

    scoring = ["--train", data / "train", "--test", data / "test", *QUICK]
    commands = script(
        training(data, tmp_path, "--encoder", "tiny", "--epochs", 2, "--chunk-size", 8),
        ["evaluate", tmp_path, *scoring, "--finetune-epochs", 1],
        ["embed", tmp_path, data / "train", "--out", tmp_path / "two.npz", *QUICK],
    )
    subprocess.run([*TORCHRUN, *commands], check=True, timeout=300)
    assert [record["step"] for record in read_metrics(Run(tmp_path))] == [2, 4]
    two = last_scores(tmp_path)
    command("evaluate", tmp_path, *scoring, "--finetune-epochs", 1)
    assert last_scores(tmp_path) == two and two["test_videos"] == 8
    command("embed", tmp_path, data / "train", "--out", tmp_path / "one.npz", *QUICK)
    one, two = (np.load(tmp_path / name) for name in ("one.npz", "two.npz"))
    assert list(one["paths"]) == list(two["paths"]) and len(one["paths"]) == 21
    np.testing.assert_allclose(one["features"], two["features"], atol=1e-5)


@pytest.mark.parametrize(("name", "width"), [("r3d_18", 512), ("r2plus1d_18", 512), ("s3d", 1024)])
def test_encoders_keep_torchvisions_names(name, width):
    from torchvision.models import get_model

    with torch.device("meta"):
        encoder, original = build_encoder(name), get_model(name)
    assert feature_width(encoder, frames=16, size=112) == width
    missing, unexpected = original.load_state_dict(encoder.state_dict(), strict=False)
    assert not unexpected and {key.split(".")[0] for key in missing} <= {"fc", "classifier"}


def test_starting_weights_and_wrong_encoders(run):
    saved = torch.load(run / "encoder.pt")
    for name in ("encoder.pt", "checkpoint.pt"):
        torch.testing.assert_close(build_encoder("tiny", run / name).state_dict(), saved)
    for arguments, message in [
        (["resnet"], "r3d_18, r2plus1d_18, s3d, tiny or module:function, got 'resnet'"),
        (["json:nothing"], "cannot load the encoder"),
        (["builtins:dict"], "must return a torch.nn.Module, got dict"),
        (["r3d_18", run / "encoder.pt"], "does not fit r3d_18: stem.0.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_encoder(*arguments)
    with pytest.raises(ValueError, match=r"features \(1, D\), got \(1, 3, 4, 8, 8\)"):
        feature_width(torch.nn.Identity(), frames=4, size=8)


def test_the_demo_plots_both_runs(tmp_path, monkeypatch):
    from PIL import Image

    from dali_pipes.trainers.video import demo

    monkeypatch.setattr(demo, "SPLITS", {"train": 10, "test": 5})
    command("train", "video", "--demo", "--out", tmp_path, "--epochs", 2, "--index", tmp_path)
    assert Image.open(tmp_path / "demo.png").size == (1200, 480)
    first, other = (read_metrics(Run(folder)) for folder in (tmp_path, tmp_path / "two-views"))
    assert first[0]["untrained_probe"] == other[0]["untrained_probe"] and "probe" in first[-1]


@pytest.mark.skipif("DALI_PIPES_SAMPLES" not in os.environ, reason="needs the sample videos")
def test_real_videos(tmp_path):
    videos, out = Path(os.environ["DALI_PIPES_SAMPLES"]) / "videos" / "ucf101", tmp_path / "run"
    small = ["--encoder", "tiny", "--size", 32, "--epochs", 1, "--index", tmp_path]
    command("train", "video", videos, "--out", out, "--preset", "ucf101", *small)
    command("evaluate", out, "--train", videos, "--test", videos, *QUICK)
    # Most clips have a sibling cut from the same film, but two classes have a single clip.
    assert 60 < last_scores(out)["retrieval"]["R@1"] < 90


if __name__ == "__main__":
    for arguments in json.loads(sys.argv[1]):
        command(*arguments)
