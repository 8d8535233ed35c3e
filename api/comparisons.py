"""Comparing methods over seeds."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedprompt.api.runs import Run
from fedprompt.common.errors import InputError, RunError
from fedprompt.common.files.storage import holding
from fedprompt.common.files.user_files import require_outside
from fedprompt.common.observer import Observer
from fedprompt.server.report.writing import write_page
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation.comparison.design import FILE, Design
from fedprompt.simulation.comparison.scores import Difference, HeldOut, Row, read_rows
from fedprompt.simulation.comparison.tables import Table, caption, tables


class Comparison:
    """A comparison's folder, finished or not. Get one from `compare` or `load_comparison`."""

    def __init__(self, path: Path, validation: bool | None = None) -> None:
        self.path, self._design = path, Design.read(path)
        validation = self._design.validation if validation is None else validation
        self.part: HeldOut = "validation" if validation else "test"

    @property
    def rows(self) -> list[Row]:
        """One for each method, with the scores of its finished runs."""
        return read_rows(self._design, self.path, self.part)

    @property
    def differences(self) -> list[Difference]:
        """Between each two methods' global models, paired by patient."""
        from fedprompt.simulation.comparison.pairing import paired_differences

        return paired_differences(self.path, self.rows, self.part)

    @property
    def tables(self) -> list[Table]:
        return tables(self.rows, self.differences)

    @property
    def caption(self) -> list[str]:
        return caption(self.rows, self.differences, self._design.seeds, self.part)

    def run(self, name: str, seed: int) -> Run:
        return Run(self.path / name / f"seed-{seed}")

    def report(self, out: str | Path | None = None) -> Path:
        """Writes the report. Without `out` that is `report.html`, with the CSV files beside it."""
        from fedprompt.simulation.comparison import files

        path, scores = Path(out or self.path / "report.html"), (self.rows, self.differences)
        if out is None:
            files.write_tables(self.path, *scores, self.part)
        return write_page(
            path,
            lambda: files.render_report(self.path, *scores, self._design.seeds, self.part, path),
        )


def load_comparison(path: str | Path, *, validation: bool | None = None) -> Comparison:
    """Opens a comparison's folder. `validation` chooses validation scores over test scores."""
    return Comparison(Path(path), validation)


def is_comparison(path: str | Path) -> bool:
    return (Path(path) / FILE).is_file()


def compare(
    study: str | Path | None = None,
    *,
    out: str | Path,
    methods: str | Sequence[str] | None = None,
    seeds: int | None = None,
    settings: Mapping[str, Any] | None = None,
    validation: bool | None = None,
    observer: Observer | None = None,
) -> Comparison:
    """Runs each method under each seed, or what is left of that in `out`.

    A key of `settings` may be `NAME:KEY`, for one method or variant. With `validation` the tables
    show validation scores, for tuning, until it is given as false.
    """
    folder, observer = Path(out).resolve(), observer or Observer()
    if not is_comparison(folder) and not RunFolder(folder).is_unused():
        raise InputError(f"{out} holds no comparison. --out takes one, or a new or empty folder.")
    earlier = Design.read(folder) if is_comparison(folder) else Design()
    names = methods.replace(",", " ").split() if isinstance(methods, str) else methods
    design = earlier.amended(None if study is None else Path(study), names, seeds, settings or {})
    design = design if validation is None else replace(design, validation=validation)
    if study is not None and (inherited := design.inherited(Path(study), settings or {})):
        observer.note(
            f"These settings still hold from an earlier command: {', '.join(inherited)}. "
            "To drop one, start another comparison."
        )
    require_outside(folder, design.shared.get("data.path"))
    observer.working("loading PyTorch")
    from fedprompt.simulation.comparison import running

    plans = running.plan_runs(design, folder, observer)
    with holding(RunFolder(folder).lock_path, f"Another process is running the comparison {out}."):
        design.write(folder)
        folders = running.write_plans(plans, observer)
        comparison, failures = Comparison(Path(out)), []
        with closing(running.run_all(folders, folder, observer)) as outcomes:
            for done, (run, problem) in enumerate(outcomes, start=1):
                observer.run_ended(running.run_label(run), problem, len(folders) - done)
                failures += [f"{running.run_label(run)}: {problem}"] if problem else []
        observer.working("writing the report")
        comparison.report()
    if failures:
        raise RunError(
            f"{len(failures)} of {len(folders)} runs failed. The others' scores are in "
            f"{Path(out) / 'report.html'}. The first was {failures[0]}"
        )
    return comparison
