"""Holds the privacy ledger against the audit log, which shows all that has left with noise."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.privacy.accounting import Charge, epsilon
from fedprompt.client.privacy.ledger import Account, Ledger
from fedprompt.common import migrations
from fedprompt.common.queries.greeting import CountQuery, HelloQuery
from fedprompt.common.queries.sums import SumQuery
from fedprompt.common.queries.training import TrainQuery
from fedprompt.common.settings.section import STORED

Entry = dict[str, Any]
_REQUESTS = {kind.__name__: kind for kind in (HelloQuery, CountQuery, SumQuery, TrainQuery)}


def release_counts(entries: Iterable[Entry]) -> Counter[tuple[str, str]]:
    """By each study's id and name."""
    return Counter((reply["study_id"], reply["study"]) for _, reply in _releases(entries))


def studies_lacking_charges(ledger: Ledger, releases: Counter[tuple[str, str]]) -> list[str]:
    """The names of the studies of which more has left than the ledger accounts for."""
    return [
        name
        for (study, name), count in releases.items()
        if count > len(ledger.studies.get(study, Account()).charges)
    ]


def rebuilt(entries: Iterable[Entry], policy: Policy, remains: Ledger) -> Ledger:
    """Charges each release again. A study of which `remains` knows more keeps its account."""
    with tempfile.TemporaryDirectory() as scratch:
        for asked, reply in _releases(entries):
            _charge_again(Path(scratch), Policy(max_delta=policy.max_delta), asked, reply)
        studies = dict(Ledger.read(Path(scratch)).studies)
    for study, account in remains.studies.items():
        if len(account.charges) > len(studies.get(study, Account()).charges):
            studies[study] = account
    charges = Ledger(studies=studies).charges()
    total = epsilon(charges, policy.max_delta) if charges else 0.0
    return Ledger(epsilon=total, delta=policy.max_delta, studies=studies)


def _charge_again(folder: Path, policy: Policy, asked: Entry, reply: Entry) -> None:
    """A release's noise follows from its study's settings and the charges before it."""
    from fedprompt.client.privacy.budget import Budget  # It needs PyTorch.

    scalars = migrations.with_upgraded_study(asked["scalars"])
    query = _REQUESTS[asked["kind"]].model_validate(scalars, context=STORED)
    budget, scalars = Budget(folder, policy, query), reply["scalars"]
    counts = scalars.get("label_counts") if reply["kind"] != "TrainReply" else None

    def plan(of: Budget) -> Charge:
        if reply["kind"] == "SumReply":
            return Charge(scalars["noise_multiplier"], 1.0, 1)
        return of.plan_histogram() if counts else of.plan(reply["round"], scalars["examples"])

    try:
        charge = plan(budget)
    except DeclinedError:  # The first release let a deleted ledger begin at zero.
        charge = plan(Budget(folder / "empty", policy, query))
    budget.spend(charge, dict(zip(query.study.classes, counts, strict=True)) if counts else None)


def _releases(entries: Iterable[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Each message that needs a charge of its own, after the nearest query of its study.

    One whose study has no query left cannot be priced, and is left out.
    """
    asked: dict[str, Entry] = {}
    unpriced: dict[str, list[Entry]] = defaultdict(list)
    seen = set()
    for line in entries:
        entry = line | line.get("unmasked", {}) | {"kind": migrations.message_kind(line["kind"])}
        scalars, study, kind = entry["scalars"], entry["study_id"], entry["kind"]
        if kind in _REQUESTS:
            asked[study] = entry
        is_update = kind in ("TrainReply", "SumReply")
        if scalars.get("epsilon") is not None and (is_update or scalars.get("label_counts")):
            # A repeated reply has the same tensors, and a histogram is drawn once.
            digests = sorted(each["sha256"] for each in entry["tensors"].values()) * is_update
            if (release := (study, *digests)) not in seen:
                seen.add(release)
                unpriced[study].append(entry)
        if study in asked:
            yield from ((asked[study], reply) for reply in unpriced.pop(study, ()))
