"""Holds the privacy ledger against the audit log, which shows all that has left with noise."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.privacy.accounting import Charge
from fedprompt.client.privacy.ledger import Account, Ledger
from fedprompt.common import migrations
from fedprompt.common.queries.base import Query
from fedprompt.common.settings.section import STORED
from fedprompt.common.wire.messages import Part, Rule

Entry = dict[str, Any]
Counts = Counter[tuple[str, str, Part]]
_Kind = Literal["size", "histogram", "update", "scores"]
# In a private study, a refusal by one of these follows from the noised size.
_SIZE_RULES = (Rule.MIN_TRAIN_IMAGES, Rule.MIN_COUNT, Rule.MIN_SUMMED_IMAGES)


class _Release(NamedTuple):
    kind: _Kind
    asked: Entry
    reply: Entry

    @property
    def part(self) -> Part:
        return self.reply["scalars"]["noise"]["part"] if self.kind == "scores" else "train"


def release_counts(entries: Iterable[Entry]) -> Counts:
    """By each study's id and name, and by the part whose patients pay."""
    return Counter((r.reply["study_id"], r.reply["study"], r.part) for r in _releases(entries))


def studies_lacking_charges(ledger: Ledger, releases: Counts) -> list[str]:
    """The names of the studies of which more has left than the ledger accounts for."""
    lacking = (
        name
        for (study, name, part), count in releases.items()
        if count > len(ledger.studies.get(study, Account()).parts()[part])
    )
    return list(dict.fromkeys(lacking))


def rebuilt(entries: Iterable[Entry], policy: Policy, remains: Ledger) -> Ledger:
    """Charges each release again. Where `remains` knows of more charges, those are kept."""
    units: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for release in _releases(entries):
            _charge_again(Path(scratch), Policy(max_delta=policy.max_delta), release)
            if migrations.is_query_of_0_2(release.asked["kind"]):
                units[release.reply["study_id"]] = "image"
        studies = dict(Ledger.read(Path(scratch)).studies)
    for study, unit in units.items():
        studies[study] = studies[study].model_copy(update={"unit": unit})
    for study, account in remains.studies.items():
        studies[study] = account.merge(studies.get(study, Account()))
    return Ledger.of(studies, policy.max_delta)


def _charge_again(folder: Path, policy: Policy, release: _Release) -> None:
    """A release's noise is stated in it, or follows from the settings and the charges before."""
    from fedprompt.client.privacy.budget import Budget  # It needs PyTorch.

    kind, asked, reply = release
    heading = {key: asked["scalars"][key] for key in ("study_id", "study")}
    query = Query.model_validate(migrations.with_upgraded_study(heading), context=STORED)
    budget, scalars = Budget(folder, policy, query), reply["scalars"]

    def plan(of: Budget) -> Charge:
        if kind == "scores":
            return Charge(scalars["noise"]["multiplier"], 1.0, scalars["noise"]["models"])
        if reply["kind"] == "SumReply" and kind == "update":
            return Charge(scalars["noise_multiplier"], 1.0, 1)
        if kind == "update":
            return of.plan(reply["round"], scalars["examples"])
        return of.plan_size() if kind == "size" else of.plan_histogram()

    try:
        charge = plan(budget)
    except DeclinedError:  # The first release let a deleted ledger begin at zero.
        charge = plan(Budget(folder / "empty", policy, query))
    drawn: dict[str, Any] = {"selection": budget.selection} if kind == "size" else {}
    if kind == "histogram":
        drawn["histogram"] = dict(zip(query.study.classes, scalars["label_counts"], strict=True))
    size = scalars.get("train_images") or scalars.get("examples")
    if size and not migrations.is_query_of_0_2(asked["kind"]):
        drawn["size"] = size
    budget.spend(charge, release.part, **drawn)


def _releases(entries: Iterable[Entry]) -> Iterator[_Release]:
    """Each thing that needs a charge of its own, with the nearest query of its study.

    One whose study has no query left cannot be priced, and is left out.
    """
    asked: dict[str, Entry] = {}
    unpriced: dict[str, list[Entry]] = defaultdict(list)
    seen: set[Hashable] = set()
    for line in entries:
        study = line["study_id"]
        if migrations.message_kind(line["kind"]).endswith("Query"):
            asked[study] = line
        elif line["direction"] != "local" and line["kind"] != "FailureReply":
            unpriced[study].append(line | line.get("unmasked", {}))
        for reply in unpriced.pop(study, ()) if study in asked else ():
            for kind, identity in _paid_for(asked[study], reply):
                if (study, kind, identity) not in seen:
                    seen.add((study, kind, identity))
                    yield _Release(kind, asked[study], reply)
                if kind == "update":  # Release 0.2.0 sent its size with these, and paid nothing.
                    seen.add((study, "size", None))


def _paid_for(asked: Entry, reply: Entry) -> Iterator[tuple[_Kind, Hashable]]:
    """What a message lets out with noise, each with what is the same when it is repeated."""
    study, scalars, kind = asked["scalars"]["study"], reply["scalars"], reply["kind"]
    is_private = study.get("privacy", {}).get("epsilon") and not study.get("given_model")
    is_admitted = kind != "Declined" or scalars["rule"] in _SIZE_RULES
    if is_private and is_admitted and not migrations.is_query_of_0_2(asked["kind"]):
        yield "size", None
    if scalars.get("epsilon") is None:
        return
    if kind in ("TrainReply", "SumReply"):
        yield "update", tuple(sorted(each["sha256"] for each in reply["tensors"].values()))
    elif scalars.get("noise"):
        yield "scores", tuple(sorted(scalars["noise"].items()))
    elif scalars.get("label_counts"):
        yield "histogram", None
