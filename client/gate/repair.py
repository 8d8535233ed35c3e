"""Mends a site's audit log and privacy ledger. Each repair is said, and entered in the log."""

import hashlib
from contextlib import suppress
from pathlib import Path

from fedprompt.client.gate.audit import unlogged_studies
from fedprompt.client.gate.audit_log import AuditLog, Repair
from fedprompt.client.gate.policy import Policy
from fedprompt.client.gate.releases import record_logged_studies, recorded_studies
from fedprompt.client.privacy.ledger import LEDGER_NAME, Ledger
from fedprompt.client.privacy.reconciling import rebuilt, release_counts, studies_lacking_charges
from fedprompt.common.errors import DamagedError, InputError, RunError, listing
from fedprompt.common.files import storage
from fedprompt.common.observer import Observer


class Records:
    def __init__(self, folder: Path, policy: Policy, observer: Observer) -> None:
        self._folder, self._policy, self._observer = folder, policy, observer
        self._log, self._ledger_path, self._charges = AuditLog(folder), folder / LEDGER_NAME, 0
        self.repairs: list[str] = []

    def repair(self, *, at_a_loss: bool = False) -> None:
        """`at_a_loss` also begins a broken log anew, and trusts what is left of it."""
        if not self._log.has_sound_end():
            kept = self._set_aside(self._log.end_path)
            self._log.rebuild_end()
            self._enter(self._log.end_path, kept, "It was rebuilt from the log's last line.")
        if at_a_loss and not self._is_intact():
            was_cut, kept = self._log.is_cut(), self._set_aside(self._log.path)
            self._log.end_path.unlink(missing_ok=True)
            self._enter(self._log.path, kept, "A new log begins.", was_cut)
        if self._is_log_lost():
            self._enter(self._log.path, None, "A new log begins.")
        ledger = self._ledger()
        if ledger is None or self._may_lack_charges(ledger):
            ledger = self._rebuild_ledger(ledger or Ledger(), at_a_loss)
        elif not self._ledger_path.exists():  # So that a missing one means a lost one.
            ledger.write(self._folder)
        self._charges = len(ledger.charges())
        if at_a_loss and not self._log.gaps() and (lacking := unlogged_studies(self._folder)):
            text = f"{self._log.path.name} lacks the study {listing(lacking)}."
            self._say(Repair(file=self._log.path.name, text=text, sha256=None))
        record_logged_studies(self._folder, self._log.surviving())

    def repair_if_changed(self) -> None:
        """Quick enough to come before every query."""
        ledger = self._ledger()
        has_log = self._log.has_sound_end() and not self._is_log_lost()
        if has_log and ledger and len(ledger.charges()) >= self._charges:
            self._charges = len(ledger.charges())
        else:
            self.repair()

    def _ledger(self) -> Ledger | None:
        with suppress(DamagedError):
            return Ledger.read(self._folder)
        return None

    def _is_log_lost(self) -> bool:
        """Whether there is none, though the site has taken part in a study."""
        if self._log.exists():
            return False
        ledger, snapshots = self._ledger(), self._folder.glob("*/round-*.safetensors")
        has_traces = any(snapshots) or bool(recorded_studies(self._folder))
        return ledger is None or bool(ledger.studies or self._charges) or has_traces

    def _may_lack_charges(self, ledger: Ledger) -> bool:
        return (
            len(ledger.charges()) < self._charges
            or bool(studies_lacking_charges(ledger, release_counts(self._log.surviving())))
            or not (self._ledger_path.exists() or self._shows_everything())
        )

    def _shows_everything(self) -> bool:
        return self._is_intact() and not self._log.was_repaired()

    def _rebuild_ledger(self, remains: Ledger, at_a_loss: bool) -> Ledger:
        path, is_certain = self._ledger_path, self._shows_everything()
        if not is_certain and not at_a_loss:
            raise InputError(
                f"The privacy ledger {path} is missing, damaged or has lost charges, and the audit "
                "log is not whole either. To go on with the charges that the log still shows, "
                f"which may be too few, run: fedprompt repair {self._folder}"
            )
        ledger = rebuilt(self._log.surviving(), self._policy, remains)
        kept = self._set_aside(path)
        ledger.write(self._folder)
        source = (
            "the audit log"
            if is_certain
            else "what is left of the audit log, and may show too little"
        )
        self._enter(path, kept, f"It was rebuilt from {source}: epsilon {ledger.epsilon:.3g}.")
        return ledger

    def _is_intact(self) -> bool:
        try:
            for _ in self._log.verified():
                pass
        except RunError:
            return False
        return True

    def _set_aside(self, path: Path) -> Path | None:
        return storage.set_aside(path) if path.exists() else None

    def _enter(self, path: Path, kept: Path | None, outcome: str, was_cut: bool = False) -> None:
        fate = f"damaged, and is kept as {kept.name}" if kept else "missing"
        text = f"{path.name} was {fate}. {outcome}"
        digest = hashlib.sha256(kept.read_bytes()).hexdigest() if kept else None
        self._say(Repair(file=path.name, text=text, sha256=digest, was_cut=was_cut))

    def _say(self, repair: Repair) -> None:
        self._log.record("local", None, repair, {})
        self.repairs.append(repair.text)
        self._observer.note(repair.text)
