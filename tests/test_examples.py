"""The examples for trainers and clusters run as they are written."""

import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dali_pipes import VideoPairLoader
from tests.cluster import OFFLINE, ROOT, real, write_clip

os.environ.update(OFFLINE)
COUNT = 12
LIBRARIES = {
    "plain": "torch",
    "lightning": "lightning",
    "fabric": "lightning",
    "accelerate": "accelerate",
    "huggingface": "transformers",
    "lightly": "lightly",
    "slowfast": "torch",
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(COUNT):
        write_clip(folder / "ab"[number % 2] / f"{number}.mp4", number, frames=32)
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LIBRARIES)
def test_two_epochs_differ_and_hold_each_video_once(name, clips, tmp_path, monkeypatch):
    pytest.importorskip(LIBRARIES[name])
    if name in ("accelerate", "huggingface"):  # its choice of device outlives an earlier test
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(True)
    seen, iterate = [], VideoPairLoader.__iter__

    def noting(loader):
        return (seen.extend(real([batch])) or batch for batch in iterate(loader))

    monkeypatch.setattr(VideoPairLoader, "__iter__", noting)
    monkeypatch.setattr(sys, "argv", ["example", str(clips), str(clips)])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"train_{name}.py"), run_name="__main__")
    first, second, evaluated = seen[:COUNT], seen[COUNT : 2 * COUNT], seen[2 * COUNT :]
    assert sorted(first) == sorted(second) == list(range(COUNT))
    assert first != second
    assert evaluated == list(range(COUNT)) * (name == "huggingface")


def test_two_nodes_go_on_from_one_ranks_checkpoint(clips, tmp_path, monkeypatch):
    """Both nodes are this machine, each with a cache of its own."""
    checkpoint = tmp_path / "run.pt"
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    with monkeypatch.context() as patch:
        alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        patch.setattr(sys, "argv", ["example", str(clips), str(checkpoint), "1"])
        for name, value in alone.items():
            patch.setenv(name, value)
        runpy.run_path(str(ROOT / "examples/train_distributed.py"))

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shared = os.environ | {"PATH": path, "PROCESSES": "1", "PORT": port, "CUDA_VISIBLE_DEVICES": ""}
    nodes = [
        subprocess.Popen(
            ["examples/two_nodes.sh", node, "127.0.0.1", clips, checkpoint, "3"],
            cwd=ROOT,
            env=shared | {"DALI_PIPES_CACHE": str(tmp_path / node)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in "01"
    ]
    try:
        said = [node.communicate(timeout=200)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert [line for line in said[0].splitlines() if "epoch" in line] == [
        "epoch 1 is done",
        "epoch 2 is done",
    ]
    saved = torch.load(checkpoint, map_location="cpu")
    assert saved["loader"]["epoch"] == 3
    assert saved["optimizer"]["state"][0]["step"] == 6 + 3 + 3


def test_the_slurm_script_requeues_itself_when_warned(tmp_path):
    """With stand-ins for SLURM's two commands."""
    stand_ins = {
        "scontrol": 'if [ "$1" = show ]; then printf "one\\ntwo\\n"; else echo "$@"; fi',
        "srun": 'echo "$@"; exec sleep 30',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": "7", "JOB_NODELIST": "nodes", "JOB_NUM_NODES": "2", "CPUS_PER_TASK": "4"}
    env = {f"SLURM_{name}": value for name, value in job.items()}
    with subprocess.Popen(
        ["bash", ROOT / "examples/slurm.sbatch", "videos", "run.pt"],
        env=env | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        try:
            launch = script.stdout.readline()
            script.send_signal(signal.SIGUSR1)
            assert script.stdout.readline() == "requeue 7\n"
        finally:
            os.killpg(script.pid, signal.SIGKILL)
    assert "--nnodes 2 " in launch and "--rdzv-endpoint one:29500 " in launch
    assert launch.endswith("examples/train_distributed.py videos run.pt\n")
