"""The folder of one run: its settings, checkpoint and exported weights."""

import pickle
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from dali_pipes.atomic import replacing
from dali_pipes.errors import DataError
from dali_pipes.trainers.settings import TrainSettings, read_settings

VERSION = 1


def load_tensors(path: Path) -> Any:
    """Read a torch file onto the CPU, running no code from it."""
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise DataError(f"{path} is damaged, or holds more than tensors") from error


class Run:
    """Reads and writes a run's folder. While training, only rank 0 touches it."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.settings_file = self.folder / "settings.toml"
        self.checkpoint_file = self.folder / "checkpoint.pt"
        self.metrics_file = self.folder / "metrics.jsonl"
        self._lock = FileLock(self.folder / ".lock")

    @property
    def trainer(self) -> str:
        """The name of the trainer that made this run."""
        trainer = read_settings(self.settings_file)[0] if self.settings_file.is_file() else None
        if trainer is None:
            raise DataError(f"{self.folder} is not a run: it has no settings.toml from a trainer")
        return trainer

    def claim(self, settings: TrainSettings) -> dict[str, Any] | None:
        """Take the folder until `release`, and return its checkpoint if there is one to resume."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise DataError(f"another process is training in {self.folder}") from None
        checkpoint = None
        if self.checkpoint_file.exists():
            checkpoint = self.read_checkpoint()
            self._check_same(checkpoint, settings)
        else:
            self._check_unused()
        for path in self.folder.glob("." + "?" * 32 + ".partial"):  # left by a killed write
            path.unlink()
        # Without a checkpoint nothing was learnt, so a failed start may be retried with changes.
        with replacing(self.settings_file) as file:
            file.write(settings.to_toml().encode())
        return checkpoint

    def release(self) -> None:
        """Let another process train here."""
        self._lock.release()

    def _check_unused(self) -> None:
        at_risk = sorted(self.folder.glob("*.pt"))
        if not (self.settings_file.exists() and read_settings(self.settings_file)[0]):
            at_risk += [path for path in (self.settings_file, self.metrics_file) if path.exists()]
        if at_risk:
            raise DataError(
                f"{self.folder} holds {at_risk[0].name}, but no checkpoint to resume; "
                "choose another folder"
            )

    def _check_same(self, checkpoint: dict[str, Any], settings: TrainSettings) -> None:
        old = {"trainer": checkpoint["trainer"]} | checkpoint["settings"]
        new = {"trainer": settings.trainer} | settings.plain()
        names = ["trainer"] if old["trainer"] != new["trainer"] else sorted(old | new)
        changes = [
            f"{name} was {old.get(name)!r}, now {new.get(name)!r}"
            for name in names
            if old.get(name) != new.get(name) and name not in settings.may_change
        ]
        if changes:
            raise DataError(
                f"{self.folder} holds a different run ({'; '.join(changes)}); choose another folder"
            )

    def write_checkpoint(self, settings: TrainSettings, state: dict[str, Any]) -> None:
        """Replace the checkpoint, atomically."""
        header = {"version": VERSION, "trainer": settings.trainer, "settings": settings.plain()}
        with replacing(self.checkpoint_file) as file:
            torch.save(header | state, file)

    def read_checkpoint(self) -> dict[str, Any]:
        """The checkpoint, on the CPU."""
        if not self.checkpoint_file.exists():
            raise DataError(f"{self.folder} has no checkpoint.pt yet")
        checkpoint = load_tensors(self.checkpoint_file)
        version = checkpoint.get("version") if isinstance(checkpoint, dict) else None
        if version != VERSION:
            raise DataError(
                f"{self.checkpoint_file} has version {version}; this release reads {VERSION}"
            )
        return checkpoint

    def weights(self) -> dict[str, Any]:
        """The method's state dict at its best epoch or, without validation, its latest step."""
        checkpoint = self.read_checkpoint()
        return checkpoint["best"] or checkpoint["method"]

    def export(self, name: str, module: torch.nn.Module) -> None:
        """Save a module's plain state dict as `name`.pt."""
        with replacing(self.folder / f"{name}.pt") as file:
            torch.save({key: value.cpu() for key, value in module.state_dict().items()}, file)
