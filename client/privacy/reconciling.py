"""Holds the privacy ledger against the audit log, which shows all that has left with noise."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fedprompt.client.policy import DeclinedError, Policy
from fedprompt.client.privacy.ledger import Account, Ledger
from fedprompt.common.messages import HelloRequest, TrainRequest
from fedprompt.common.settings.limits import STORED

Entry = dict[str, Any]


def studies_lacking_charges(ledger: Ledger, entries: Iterable[Entry]) -> list[str]:
    """The names of the studies of which more has left than the ledger accounts for."""
    releases = Counter((reply["study_id"], reply["study"]) for _, reply in _releases(entries))
    return [
        name
        for (study, name), count in releases.items()
        if count > len(ledger.studies.get(study, Account()).charges)
    ]


def rebuilt(entries: Iterable[Entry], policy: Policy) -> Ledger:
    """Charges each release again. Its noise follows from its request and the charges before."""
    from fedprompt.client.privacy.budget import Budget  # It needs PyTorch.

    unlimited = Policy(max_delta=policy.max_delta)
    with tempfile.TemporaryDirectory() as scratch:
        for asked, reply in _releases(entries):
            kind = TrainRequest if reply["kind"] == "TrainReply" else HelloRequest
            request = kind.model_validate(asked["scalars"] if asked else {}, context=STORED)
            budget = Budget(Path(scratch), unlimited, request)
            if isinstance(request, TrainRequest):
                size = (request.round, reply["scalars"]["examples"])
                try:
                    charge = budget.plan(*size)
                except DeclinedError:  # The first release let a deleted ledger begin at zero.
                    charge = Budget(Path(scratch, "empty"), unlimited, request).plan(*size)
                budget.spend(charge)
            else:
                budget.spend_on_histogram(reply["scalars"]["label_counts"])
        return Ledger.read(Path(scratch))


def _releases(entries: Iterable[Entry]) -> Iterator[tuple[Entry | None, Entry]]:
    """Each message that needs a charge of its own, after the request that it answers."""
    asked: dict[tuple[str, bool], Entry] = {}
    seen = set()
    for entry in entries:
        scalars, study, kind = entry["scalars"], entry["study_id"], entry["kind"]
        if kind in ("HelloRequest", "TrainRequest"):
            asked[study, kind == "TrainRequest"] = entry
        is_update = kind == "TrainReply"
        if scalars.get("epsilon") is not None and (is_update or scalars.get("label_counts")):
            # A repeated reply has the same tensors, and a histogram is drawn once.
            digests = sorted(each["sha256"] for each in entry["tensors"].values()) * is_update
            if (release := (study, *digests)) not in seen:
                seen.add(release)
                yield asked.get((study, is_update)), entry
