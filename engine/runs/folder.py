"""The files of one run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import filelock

from fastecb.data_pipeline.atomic import write_text
from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import PHASES, Config, differences, from_dict, with_values
from fastecb.engine.config.yaml_text import as_yaml, read_yaml
from fastecb.engine.runs.checkpoints import Checkpoints
from fastecb.engine.runs.migrations import FORMAT, upgraded
from fastecb.engine.runs.records import Position, Result
from fastecb.engine.runs.storage import DamagedFile

# In a sweep, what the folder of a shared warm-up is called.
WARMUP_NAME = "warmup"


def model_file_of(path: str | Path) -> Path:
    """A run folder stands for its model."""
    folder = RunFolder(path)
    return folder.model_file if folder.path.is_dir() else folder.path


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.result_file = self.path / "result.json"
        self.model_file = self.path / "model.safetensors"
        self.teacher_file = self.path / "teacher.safetensors"
        self.labels_file = self.path / "labels.csv"
        self.plan_file = self.path / "plan.json"
        self.audit_file = self.path / "audit.csv"
        self.ledger_file = self.path / "drawn.json"
        # The model in service, and one that was to replace it and proved worse.
        self.earlier_file = self.path / "earlier.safetensors"
        self.retrained_file = self.path / "retrained.safetensors"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @classmethod
    def around(cls, path: str | Path) -> "RunFolder":
        """Given itself or its model file."""
        folder = cls(path)
        return cls(folder.path.parent) if folder.path == cls(folder.path.parent).model_file else folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, so a killed run never blocks its own resume."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(
                f"{self.path} holds a run that is still running. Choose another output."
            ) from error
        except OSError as error:
            raise InputError(f"output: cannot use {self.path} as a run folder: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def config(self) -> Config:
        if not self.config_file.is_file():
            raise InputError(f"{self.path} is not a fastecb run: it has no config.yaml")
        damaged = DamagedFile(f"{self.config_file} is damaged, or fastecb did not write it")
        try:
            stored = read_yaml(self.config_file, stored=True)
        except InputError as error:
            raise damaged from error
        try:
            config = from_dict(upgraded("config", stored, self.config_file))
            return with_values(config, self.own_files(config.data.labels))
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged from error

    def own_files(self, labels: str | None) -> dict[str, str]:
        """The settings that name a file of this folder, wherever the folder lay when they were stored."""
        is_own = Path(labels or "").name == self.labels_file.name and self.labels_file.is_file()
        return {"data.labels": str(self.labels_file.absolute())} if is_own else {}

    def has_work(self) -> bool:
        has_metrics = self.metrics_file.is_file() and self.metrics_file.stat().st_size > 0
        return (
            has_metrics
            or bool(self.checkpoints.paths())
            or self.result_file.exists()
            or self.model_file.exists()
        )

    def check_compatible(self, config: Config) -> None:
        """Refuse to write over anything but an earlier part of the same run."""
        if not self.config_file.exists():
            written = [self.metrics_file, self.result_file, self.model_file, self.path / "split.json.gz"]
            written += [self.teacher_file, self.earlier_file, self.retrained_file]
            self._refuse_any([*written, *self.checkpoints.paths(), *self._lists(config)])
            return
        try:
            stored = self.config()
        except InputError as error:
            raise InputError(f"{error}. Its files would be overwritten: choose another output.") from error
        if self.has_work() and (changed := differences(stored, config)):
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changed)}. Choose another output."
            )
        if stored.data.lists:  # so it wrote none
            self._refuse_any(self._lists(config))

    def _lists(self, config: Config) -> list[Path]:
        """Those that the run's own could replace, or be read back among."""
        return [] if config.data.lists else sorted((self.path / "lists").glob("*.txt"))

    def _refuse_any(self, paths: list[Path]) -> None:
        if taken := [path for path in paths if path.is_dir() or (path.exists() and path.stat().st_size)]:
            raise InputError(
                f"{taken[0]} is not part of a run in {self.path}, and would be overwritten: "
                "move it, or choose another output."
            )

    def write_config(self, config: Config) -> None:
        write_text(self.config_file, as_yaml({"format": FORMAT} | config.to_dict()))

    def result(self) -> Result | None:
        """None until the run has finished the steps that its config asks for."""
        if not self.result_file.is_file():
            return None
        try:
            stored = json.loads(self.result_file.read_bytes())
            result = cast(Result, {"format": FORMAT} | upgraded("result", stored, self.result_file))
            return result if result["last"]["step"] == self.config().schedule.adapt_steps else None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedFile(
                f"{self.result_file} is damaged. Delete it, and train again to remake it."
            ) from error

    def write_result(self, result: Result) -> None:
        write_text(self.result_file, json.dumps({"format": FORMAT, **result}, indent=2) + "\n")

    def metrics(self, up_to: Position | None = None) -> list[dict[str, Any]]:
        """The rows, less a last one that a kill cut short, and less any past the position `up_to`."""
        *lines, _ = self.metrics_file.read_bytes().split(b"\n") if self.metrics_file.is_file() else [b""]
        try:
            rows = [json.loads(line) for line in lines if line.strip()]
            return [
                row for row in rows if up_to is None or (PHASES.index(row["phase"]), row["step"]) <= up_to
            ]
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFile(f"{self.metrics_file} is damaged: {error}. Mend or delete it.") from error

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_text(self.metrics_file, "".join(json.dumps(row) + "\n" for row in rows))

    def append_metrics(self, row: dict[str, Any]) -> None:
        append(self.metrics_file, f"{json.dumps(row)}\n".encode())


def append(log: Path, record: bytes) -> None:
    try:
        with log.open("ab") as file:
            file.write(record)
    except OSError as error:
        raise InputError(f"Cannot write {log}: {error.strerror}. What was saved before is intact.") from error
