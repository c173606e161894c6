"""The commands that are not trainers, and the package as it is installed."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from dali_pipes.cli import app, doctor
from dali_pipes.kernels import cpu

ROOT = Path(__file__).parent.parent


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout


def test_help_imports_nothing_heavy():
    script = "import sys, dali_pipes.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"torch", "numba", "av", "cupy", "nvidia.dali", "sklearn"}


def test_an_error_is_one_line(tmp_path):
    command = [sys.executable, "-m", "dali_pipes", "index", tmp_path / "absent"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        2,
        f"error: {tmp_path / 'absent'} does not exist\n",
    )


def test_demo(tmp_path, device):
    code, text = run("demo", "--out", tmp_path / "views.png", "--device", device)
    assert code == 0 and " a second" in text
    assert (
        ("kernel: CUDA" in text and "dali " in text)
        if device == "cuda"
        else "kernel: Numba" in text
    )
    assert Image.open(tmp_path / "views.png").height > 4 * 112


def test_preview_follows_the_settings(scenes, tmp_path):
    common = ("preview", scenes, "--size", "60,80", "--videos", 1, "--frames", 3, "--out")
    run(*common, tmp_path / "four.png", "--tiles", "2,1", "--weight", "1")
    run(*common, tmp_path / "one.png", "--recipe", "kinetics")
    four, one = Image.open(tmp_path / "four.png"), Image.open(tmp_path / "one.png")
    assert four.height - one.height == 3 * 63
    upper, lower = (four.crop((190, top, 270, top + 30)) for top in (66, 96))
    assert upper.tobytes() == lower.tobytes() and len(upper.getcolors(9999)) > 50


def test_doctor(device, monkeypatch):
    code, text = run("doctor")
    assert code == 0 and text.count("ok  ") >= (6 if device == "cuda" else 2)
    render = cpu.render
    monkeypatch.setattr(
        cpu, "render", lambda launch: render(launch._replace(frames=launch.frames[::-1].copy()))
    )
    code, text = run("doctor")
    assert code == 1 and "pixels are off" in text


def test_doctor_names_what_is_missing_or_doubled():
    installed = dict.fromkeys(
        ["nvidia-dali-cuda120", "nvidia-dali-cuda130", "cupy-cuda12x", "torch", "numpy", "av"], "1"
    )
    doubled, compiler, numba = doctor.installation_problems(installed)
    assert "pip uninstall nvidia-dali-cuda120 nvidia-dali-cuda130" in doubled
    assert "nvidia-cuda-nvrtc-cu12" in compiler and "pip install numba" in numba


def test_index_reports_what_the_data_holds(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "\x1b[2Jbad\n.mp4").write_text("<html>")
    code, text = run("index", data, "--deep")
    assert code == 0 and "10 usable videos of 11" in text and "\x1b" not in text
    for expected in (
        "h264 yuv420p (10)",
        "128×96 (10)",
        "median 4,",
        r"\x1b[2Jbad\n.mp4': not a video",
    ):
        assert expected in text
    (data / "bounce" / "000.mp4").write_bytes(b"")
    assert "Indexed 0 files" in run("index", data)[1]
    assert "9 usable videos of 11" in run("index", data, "--refresh")[1]


def test_bench(scenes, tmp_path):
    data = shutil.copytree(scenes / "bounce", tmp_path / "data")
    (data / "broken.mp4").write_text("<html>")
    quick = ("--seconds", 0, "--repeats", 2, "--size", 32, "--frames", 4, "--batch-size", 2)
    with pytest.warns(UserWarning, match="broken.mp4"):
        code, text = run(
            "bench", data, "--peers", "tuned,CUDA", "--device", "cpu", "--out", tmp_path, *quick
        )
    assert code == 0 and "× the fastest peer, torchcodec tuned" in text
    assert (
        "Not run: torchcodec CUDA, as it needs a GPU" in text
        and "Estimate, not a measurement" in text
    )
    (result,) = json.loads((tmp_path / "bench.json").read_text())["comparisons"]
    assert len(result["work"]["paths"]) == 5 and len(result["figures"]) == 4
    assert all(
        len(each["rates"]) == 2 and min(each["rates"]) > 0 for each in result["figures"].values()
    )
    assert Image.open(tmp_path / "bench.png").width > 500


def test_the_wheel_has_one_top_level_package(tmp_path):
    source = tmp_path / "source"
    skip = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "docs")
    shutil.copytree(ROOT, source, symlinks=True, ignore=skip)
    script = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=source, check=True, capture_output=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"dali_pipes"}
    expected = (
        "kernels/render.cu",
        "kernels/cpu.py",
        "trainers/loop.py",
        "benchmarks/peers/video.py",
    )
    assert {f"dali_pipes/{name}" for name in expected} <= set(names)
    assert not (ROOT / "kernels" / "__init__.py").exists()  # it would shadow Hugging Face's
