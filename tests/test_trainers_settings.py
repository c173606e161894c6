"""Settings from defaults, presets, TOML and flags."""

import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from dali_pipes.trainers.flags import with_flags
from dali_pipes.trainers.settings import EvaluateSettings
from dali_pipes.trainers.video.settings import VideoSettings


def typed(settings, *arguments):
    seen, app = {}, typer.Typer()

    @app.command()
    @with_flags(settings)
    def command(**flags):
        seen.update(flags)

    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return seen


def test_flags_override_the_file_and_the_file_its_preset(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text('\ufeffdata = "clips"\npreset = "kinetics"\nepochs = 7\nsize = 64\n', "utf-8")
    flags = typed(VideoSettings, "--size", "32", "--strides", "1", "3", "--no-single-shot")
    assert flags == {"size": 32, "strides": (1, 3), "single_shot": False}
    settings = VideoSettings.load(file, **flags)
    assert (settings.optimizer, settings.epochs, settings.size) == ("lars", 7, 32)
    assert not settings.single_shot and settings.data.is_absolute()


@pytest.mark.parametrize("preset", VideoSettings.presets)
def test_presets_keep_to_one_shot_and_survive_saving(tmp_path, preset):
    settings = VideoSettings.load(data='it\'s "é"\\', preset=preset)
    (tmp_path / "a.toml").write_text(settings.to_toml(), "utf-8")
    assert settings.single_shot and VideoSettings.load(tmp_path / "a.toml") == settings


def test_a_choice_of_numbers_is_a_number():
    assert EvaluateSettings.parse(typed(EvaluateSettings, "--test", "a", "--crops", "3")).crops == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "unknown setting 'epoch' .did you mean 'epochs'"),
        ("batch-size = 3", "did you mean 'batch_size'"),
        ("[train]\nepochs = 3", "unknown setting 'train'"),
        ("epochs = 0", "epochs: .* 1, got 0"),
        ("epochs = true", "epochs: .*got True"),
        ("temperature = nan", "temperature: .*got nan"),
        ('optimizer = "adam"', "'adamw', 'sgd', 'lars' or 'lamb', got 'adam'"),
        ('preset = "hmdb"', "'ucf101' or 'kinetics', got 'hmdb'"),
        ("strides = [2, 2]", "two different speeds"),
        ("hard_fraction = 0.1", "set both"),
        ("epochs: 3", "not a TOML file"),
        ("version = 2", "has version 2"),
        ('trainer = "retrieval"', "for the retrieval trainer"),
    ],
)
def test_a_wrong_file_is_named_with_its_cause(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        VideoSettings.load(tmp_path / "a.toml", data="clips")
    assert "a.toml" in str(error.value) and "\n" not in str(error.value)


def test_the_commands_import_nothing_heavy():
    code = "import sys, dali_pipes.cli.train; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"av", "numba", "sklearn", "torch"}
