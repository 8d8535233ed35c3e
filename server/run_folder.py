"""The run folder, the only record of a study.

`docs/reference/run-folder.md` describes its files.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError
from fedprompt.common.files import storage
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays, holding
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.settings.loading import amend, read_given_model
from fedprompt.common.settings.section import STORED
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.server.round_log import RoundLog

_LOCK = ".lock"
_PACKAGES = ("fedprompt", "flwr", "ray", "torch", "open_clip_torch", "transformers", "numpy")


class RunInfo(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    created: str
    study: Study
    codebook: Codebook | None
    notes: tuple[str, ...]
    versions: dict[str, str]
    # Of a real study: the lead's name, or the user on the coordinator's machine.
    submitted_by: str | None = None
    # In a simulation, how many images were read, left out, and dealt into each part.
    images: dict[str, int] = {}
    # Also the patients that were read, and those of each part: by class, and last in all.
    patients: dict[str, list[int]] = {}
    # A masked study's sites, with their public keys, and the names on its rosters before that.
    roster: dict[str, str] | None = None
    earlier_rosters: tuple[tuple[str, ...], ...] = ()
    # In a plain study, the sites that mask their counts of validation, and of test images.
    count_rosters: dict[str, dict[str, str]] = {}
    # Settings that no longer exist, and that this run had changed from their defaults.
    removed_settings: dict[str, Any] = {}

    @classmethod
    def new(cls, study: Study, codebook: Codebook | None, notes: Sequence[str]) -> "RunInfo":
        versions = {
            name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)
        }
        return cls(
            id=uuid.uuid4().hex,
            created=timestamp(),
            study=study,
            codebook=codebook,
            notes=tuple(notes),
            versions=versions,
        )

    def heading(self) -> dict[str, Any]:
        """What every request begins with."""
        shared = {"study": self.study.shareable(), "codebook": self.codebook, "roster": self.roster}
        return {"study_id": self.id, "submitted_by": self.submitted_by, **shared}


@dataclass(frozen=True)
class Checkpoint:
    round: int
    model: Arrays
    velocity: Arrays
    roster: dict[str, Any]
    strategy_arrays: Arrays
    strategy_values: dict[str, Any]
    # The round's line of rounds.jsonl; round 0, the state before any training, has none.
    record: dict[str, Any] | None
    calibration: Calibration | None = None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model.safetensors"
        self.report_path = path / "report.html"
        self.lock_path = path / _LOCK
        self.failure_path = path / "failure.json"
        self.info_path = path / "run.json"
        self.checkpoint_path = path / "checkpoint.safetensors"
        self.rounds_path = path / "rounds.jsonl"
        self.summary_path = path / "summary.json"
        self.evidence_path = path / "evidence.json"
        self.given_path = path / "given.safetensors"
        self.round_log = RoundLog(self.rounds_path, self.summary_path)

    def holds_run(self) -> bool:
        return self.info_path.is_file()

    def is_unused(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        return all(map(_is_scratch, self.path.iterdir()))

    def is_finished(self, study: Study) -> bool:
        """Whether `study`, the folder's own or an amended one, has nothing left to do."""
        summary = self.summary()
        return (
            summary is not None
            and summary["rounds_completed"] == study.rounds
            and not summary["missing"]
            and not lacks_evidence(summary)
            and not self.has_lost_evidence(summary)
            and not self.lacks_novel_scores(summary)
        )

    def has_lost_evidence(self, summary: dict[str, Any]) -> bool:
        """Whether the summary was written with an `evidence.json` that is no longer there."""
        return "without_histograms" in summary and not self.evidence_path.exists()

    def require_rounds(self) -> None:
        """Raises `DamagedError` if `rounds.jsonl` is gone, though it has been written."""
        if self.rounds_path.exists():
            return
        # The first round's line follows its checkpoint by a moment.
        if self.summary_path.exists() or ((found := self.checkpoint()) and found.round > 1):
            raise DamagedError(
                f"{self.path} lacks {self.rounds_path.name}. Restore it from a copy."
            )

    def model(self) -> ModelFile:
        """The global model of the last finished round."""
        if self.model_path.exists():
            return ModelFile.read(self.model_path)
        if self.round_log.lines() or self.summary_path.exists():
            raise DamagedError(f"{self.path} lacks {self.model_path.name}. Restore it from a copy.")
        raise InputError(
            f"{self.path} has no model yet: {self.model_path.name} is written when a round has "
            "finished."
        )

    def lacks_novel_scores(self, summary: dict[str, Any]) -> bool:
        """A simulation adds them after the coordinator has written the summary."""
        return bool(self.info().study.partition.novel_classes) and "base_to_novel" not in summary

    def require_unused(self) -> None:
        if self.holds_run():
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, or add --resume to go on."
            )
        if not self.is_unused():
            what = "is not empty" if self.path.is_dir() else "is a file"
            raise InputError(f"{self.path} {what}. --out takes a new or empty folder.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this process the folder's only writer. The lock ends with the process."""
        with holding(self.lock_path, f"Another process is running the study in {self.path}."):
            self.lock_path.touch()  # Its time tells a monitor when this attempt began.
            yield

    def write_info(self, info: RunInfo) -> None:
        if info.study.given_model and not self.holds_run():  # It may change or move meanwhile.
            read_given_model(info.study.given_model).write(self.given_path)
        storage.write_json(self.info_path, info.model_dump(mode="json"), migrations.RUN_INFO)

    def info(self) -> RunInfo:
        if not self.holds_run():
            raise DamagedError(f"{self.path} is not a run folder: it has no run.json.")
        stored = storage.read_json(self.info_path, migrations.RUN_INFO)
        try:
            return RunInfo.model_validate(migrations.upgrade_run_info(stored), context=STORED)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise DamagedError(
                f"{self.info_path} is damaged or from a later release: cannot read {place}."
            ) from error

    def commit(self, info: RunInfo, checkpoint: Checkpoint) -> None:
        """A round is finished once its checkpoint is in place. All else follows from that."""
        arrays = storage.prefixed("model", checkpoint.model)
        arrays |= storage.prefixed("velocity", checkpoint.velocity)
        arrays |= storage.prefixed("strategy", checkpoint.strategy_arrays)
        header = {
            "round": checkpoint.round,
            "roster": checkpoint.roster,
            "strategy": checkpoint.strategy_values,
            "record": checkpoint.record,
            "calibration": checkpoint.calibration and checkpoint.calibration.model_dump(),
        }
        self.summary_path.unlink(missing_ok=True)
        self.evidence_path.unlink(missing_ok=True)
        storage.write_tensors(self.checkpoint_path, arrays, header, migrations.CHECKPOINT)
        self.publish(info, checkpoint)

    def publish(self, info: RunInfo, checkpoint: Checkpoint) -> None:
        """Brings the model and `rounds.jsonl` up to the checkpoint. Safe to repeat."""
        if checkpoint.record is None:
            return
        study = amend(info.study, {"backbone.fingerprint": checkpoint.roster["fingerprint"]})
        model = ModelFile(checkpoint.model, study, info.codebook, checkpoint.round)
        replace(model, calibration=checkpoint.calibration, study_id=info.id).write(self.model_path)
        self.round_log.put(checkpoint.round, checkpoint.record)

    def checkpoint(self) -> Checkpoint | None:
        if not self.checkpoint_path.exists():
            return None
        arrays, header = storage.read_tensors(self.checkpoint_path, migrations.CHECKPOINT)
        return Checkpoint(
            round=header["round"],
            model=storage.under("model", arrays),
            velocity=storage.under("velocity", arrays),
            roster=header["roster"],
            strategy_arrays=storage.under("strategy", arrays),
            strategy_values=header["strategy"],
            record=header["record"],
            calibration=Calibration(**stored) if (stored := header.get("calibration")) else None,
        )

    def require_resumable(self) -> int:
        """The last finished round. Going on from a folder that lacks a part would overwrite it."""
        checkpoint, lines = self.checkpoint(), len(self.round_log.lines())
        if checkpoint is None and (lines or self.model_path.exists()):
            raise InputError(f"Cannot resume {self.path}: {self.checkpoint_path.name} is missing.")
        if checkpoint and not checkpoint.round - 1 <= lines <= checkpoint.round:
            raise InputError(
                f"Cannot resume {self.path}: {self.rounds_path.name} is missing rounds."
            )
        return checkpoint.round if checkpoint else 0

    def rounds(self) -> list[dict[str, Any]]:
        return self.round_log.parse(self.round_log.lines())

    def write_summary(self, summary: dict[str, Any]) -> None:
        storage.write_json(self.summary_path, summary, migrations.SUMMARY)

    def summary(self) -> dict[str, Any] | None:
        """`None` until the last round's model has been scored."""
        if not self.summary_path.exists():
            return None
        summary = storage.read_json(self.summary_path, migrations.SUMMARY)
        return summary if summary["rounds_completed"] == self.info().study.rounds else None

    def write_evidence(self, evidence: dict[str, Any]) -> None:
        storage.write_json(self.evidence_path, evidence, migrations.EVIDENCE)

    def evidence(self) -> dict[str, Any] | None:
        """It goes with the summary. A run of the first release has none."""
        if (summary := self.summary()) and self.has_lost_evidence(summary):
            raise DamagedError(
                f"{self.path} lacks {self.evidence_path.name}. Restore it from a copy, or resume "
                "the study to score the model again."
            )
        is_there = summary and self.evidence_path.exists()
        return storage.read_json(self.evidence_path, migrations.EVIDENCE) if is_there else None

    def write_failure(self, error: str, left_out: dict[str, str]) -> None:
        """Why the study could not go on. A round that fails gets no line in `rounds.jsonl`."""
        storage.write_json(
            self.failure_path, {"error": error, "left_out": left_out}, migrations.FAILURE
        )

    def forget_failure(self) -> None:
        self.failure_path.unlink(missing_ok=True)

    def failure(self) -> dict[str, Any] | None:
        return (
            storage.read_json(self.failure_path, migrations.FAILURE)
            if self.failure_path.exists()
            else None
        )


def find_runs(path: Path, depth: int = 3) -> Iterator[Path]:
    """The run folders in or below `path`. The default depth reaches comparison/method/seed-0."""
    with suppress(OSError):
        if RunFolder(path).holds_run():
            yield path
        elif depth:
            for child in sorted(path.iterdir()):
                if not child.name.startswith(".") and child.is_dir():
                    yield from find_runs(child, depth - 1)


def lacks_evidence(summary: dict[str, Any]) -> bool:
    """Whether a site was away for the scores or had yet to decide, so that asking again helps."""
    passing = {"no-reply", "not-connected", "state-unavailable"}
    return summary.get("masking_failed", False) or bool(
        passing & {*summary.get("without_histograms", {}).values()}
    )


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _is_scratch(path: Path) -> bool:
    return path.name == _LOCK or path.suffix == storage.PARTIAL_SUFFIX
