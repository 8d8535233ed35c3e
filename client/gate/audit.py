"""What has left a site, from its audit log."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.releases import recorded_studies
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.client.privacy.reconciling import release_counts, studies_lacking_charges
from fedprompt.common import migrations
from fedprompt.common.errors import InputError, RunError, listing
from fedprompt.common.wire.masking import CHECK

# In a masked study these are withheld, or else sent in the clear.
_NEVER_MASKED = {
    "group scores",
    "scores without counts",
    "two labels that look swapped",
    "noised scores without counts",
    "the site's own clinical scores",
}


class NoAuditLogError(InputError):
    """The site has had no message yet, as far as its other records show."""


@dataclass
class StudyAudit:
    name: str
    id: str
    first: str
    last: str = ""
    # The messages that left, by kind, and the numbers in their tensors.
    messages: Counter[str] = field(default_factory=Counter)
    tensor_values: int = 0
    # How many of those messages held each kind of information.
    contents: Counter[str] = field(default_factory=Counter)
    declined: Counter[str] = field(default_factory=Counter)
    epsilon: float | None = None
    delta: float | None = None
    # "patient", or "image" for a study that began under release 0.2.0.
    privacy_unit: str | None = None


@dataclass(frozen=True)
class Audit:
    lines: int
    last_hash: str | None
    studies: list[StudyAudit]
    # Of all private studies together.
    epsilon: float | None
    delta: float | None
    privacy_unit: str | None
    # What has been mended in the log or the ledger, and when.
    repairs: list[str] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)
    # The time of the last repair before which lines may be missing, if there was one.
    whole_since: str | None = None


def audit(state: str | Path, *, expect: str | None = None) -> Audit:
    """Verifies a site's audit log and sums it up. Raises `RunError` if it is not intact.

    `expect` is the `last_hash` of an earlier audit, which the log must still hold. A log that may
    have lost lines passes only with a hash from after that loss.
    """
    folder = Path(state)
    log = AuditLog(folder)
    if not log.exists() and (lacking := unlogged_studies(folder)):
        raise RunError(f"The audit log {log.path} is gone, with the study {listing(lacking)}.")
    if not log.exists():
        raise NoAuditLogError(
            f"{folder} has no audit log. Give the --state folder of a site that has had a message."
        )
    lines, last_hash, awaited = 0, None, expect and expect.strip().lower()
    if awaited is not None and not re.fullmatch("[0-9a-f]{64}", awaited):
        raise InputError(f"{expect!r} is not a hash. Give all 64 characters that an audit printed.")
    studies: dict[str, StudyAudit] = {}
    repairs, decisions = [], []
    older: set[str] = set()  # The studies that began under release 0.2.0, whose sizes are exact.
    gaps = log.gaps()
    is_gap_known = awaited is not None
    for entry in log.verified():
        lines, last_hash = lines + 1, entry["hash"]
        if awaited is None and entry in gaps:
            is_gap_known = False
        awaited = None if awaited == last_hash else awaited
        if migrations.is_query_of_0_2(entry["kind"]):
            older.add(entry["study_id"])
        if entry["direction"] == "out":
            key, name = entry["study_id"] or "", entry["study"] or "(unreadable requests)"
            _add(studies.setdefault(key, StudyAudit(name, key, entry["time"])), entry, key in older)
        elif entry["kind"] == "Decision":
            text = "{study} ({code}) {decision} by {by}".format(**entry["scalars"])
            decisions.append(f"{entry['time'][:19]} UTC: {text}")
        elif entry["direction"] == "local":
            repairs.append(f"{entry['time'][:19]} UTC: {entry['scalars']['text']}")
    if awaited is not None:
        raise RunError(f"The audit log {log.path} has no line with the hash {expect}.")
    since = f"{gaps[-1]['time'][:19]} UTC" if gaps else None
    if gaps and not is_gap_known:
        raise RunError(
            f"The audit log {log.path} may have lost lines. At {since}: "
            f"{gaps[-1]['scalars']['text']} Note that in the hospital's own records. To audit "
            f"what the log holds from then on, add: --expect {last_hash}"
        )
    if not gaps and (lacking := unlogged_studies(folder)):
        raise RunError(
            f"The audit log {log.path} lacks the study {listing(lacking)}, which the site's other "
            "records know. To put that into the log, stop the site and run: "
            f"fedprompt repair {folder}"
        )
    # The log is read first: a running site charges its ledger before it writes the line.
    releases = release_counts(log.surviving())
    ledger = Ledger.read(folder)
    if lacking := studies_lacking_charges(ledger, releases):
        raise RunError(
            f"The privacy ledger in {folder} has lost charges of the study {lacking[0]}: the site "
            "has spent more of its privacy budget than the ledger shows. To rebuild it, stop the "
            f"site and run: fedprompt repair {folder}"
        )
    for key, study in studies.items():
        if account := ledger.studies.get(key):
            study.epsilon, study.delta = account.epsilon, account.delta
            study.privacy_unit = account.unit
    return Audit(
        lines,
        last_hash,
        list(studies.values()),
        **ledger.total(),
        repairs=repairs,
        decisions=decisions,
        whole_since=since,
    )


def unlogged_studies(state_folder: Path) -> list[str]:
    """The studies that the privacy ledger or the record of releases knows, and the log does not."""
    # These are read first: a running site logs a query before it writes either.
    known = {key: account.name for key, account in Ledger.read(state_folder).studies.items()}
    known |= recorded_studies(state_folder)
    logged = {entry["study_id"] for entry in AuditLog(state_folder).surviving()}
    return sorted({name for key, name in known.items() if key not in logged})


def _add(study: StudyAudit, entry: dict[str, Any], is_older: bool) -> None:
    kind, scalars = entry["kind"], entry["scalars"]
    study.last = entry["time"]
    study.messages[kind] += 1
    study.tensor_values += sum(math.prod(tensor["shape"]) for tensor in entry["tensors"].values())
    if kind == "Declined":
        study.declined[scalars["rule"]] += 1
    if CHECK in entry["tensors"]:
        masked = _held(entry | entry["unmasked"], is_older) - _NEVER_MASKED
        study.contents.update(f"masked {what}" for what in sorted(masked))
        entry = entry | {"tensors": {}}
    study.contents.update(sorted(_held(entry, is_older)))


def _held(entry: dict[str, Any], is_older: bool) -> set[str]:
    kind, scalars = entry["kind"], entry["scalars"]
    how = "exact" if scalars.get("epsilon") is None else "noised"
    size = "number of training images"
    size = size if how == "exact" or is_older else "noised number of training patients"
    noised = "noised " * bool(scalars.get("noise"))
    summed = {*entry["tensors"]} if kind == "SumReply" else set()
    scored = {*entry["tensors"]} if kind == "ScoreReply" else set()
    held = {
        "a key for masking": kind == "KeyReply",
        "numbers of patients, cases, images and skipped files": kind == "SurveyReply",
        "shares of the images' kinds, sizes and brightness": kind == "SurveyReply",
        "which classes the site has": scalars.get("has_classes"),
        "the number of labels": scalars.get("labels"),
        "which backbones and device the site has": kind == "SurveyReply",
        "two labels that look swapped": scalars.get("swapped"),
        "first prompts": kind == "Hello" and entry["tensors"],
        f"{how} trained prompts": kind == "TrainReply" and entry["tensors"],
        size: scalars.get("train_images") or scalars.get("examples"),
        f"{how} label counts": scalars.get("label_counts") or "counts" in summed,
        f"{how} sums of features": {"sum", "sums"} & summed,
        f"{how} sums of products of features": "gram" in summed,
        f"{how} mean and variance of each feature": "weighted_squares" in summed,
        "summed validation losses": "losses" in summed,
        "training loss": scalars.get("loss") is not None,
        "diagnostics": scalars.get("report", {}).get("scores"),
        "group scores": scalars.get("report", {}).get("vectors"),
        f"{noised}confusion counts": scalars.get("confusions"),
        f"{noised}scores without counts": scalars.get("scores"),
        "scores of models without this site and of it alone": "alone" in scalars,
        "class counts of held-out images": "images" in scored,
        "losses for calibration": "losses" in scored,
        "sums that tell familiar images": "signals" in scored,
        "histograms of scores": "histogram" in scored,
        "subgroup counts": "histogram" in scored and entry["tensors"]["histogram"]["shape"][0] > 1,
        "moments for intervals": "squares" in scored,
        "each class's cases by stated risk": "risks" in scored,
        "the site's own clinical scores": scalars.get("own") or scalars.get("tables"),
    }
    return {what for what, is_held in held.items() if is_held}
