"""The phases that make a model by rounds. Flower's own loop, `Strategy.start`, cannot resume."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import cast

from flwr.app import ConfigRecord, Message

from fedprompt.common.errors import RunError, listing
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.greeting import CountQuery, Hello, HelloQuery
from fedprompt.common.wire.messages import to_record
from fedprompt.server import records
from fedprompt.server.collect import Collected, collect
from fedprompt.server.phases.evaluate import validate
from fedprompt.server.records import Training
from fedprompt.server.session import Session, TooFewSitesError
from fedprompt.strategies.screening import Refusal, RefusedError, SiteReply, all_finite


def count(session: Session) -> None:
    """Finds the number of training images of each class, unless the greetings have told them."""
    roster = session.roster
    if roster.images():
        return
    found = collect(session, "counting", CountQuery(**session.heading()), {})
    assert found.attempt
    if shy := [site for site, offer in found.attempt.offers.items() if "counts" in offer.withholds]:
        outcome = "the overall scores leave those sites out"
        if not found.attempt.givers("counts"):
            outcome = (
                "too few other sites are left to mask theirs, so there will be no pooled scores"
            )
        session.note(
            f"The policy withholds counts at {listing(shy)}: {outcome}. A site's policy can "
            "release its own scores with own_scores = true."
        )
    images, lacking, *counts = map(round, found.totals["counts"])
    roster.total_images, roster.total_counts = images, None if lacking else counts


def initialise(session: Session) -> None:
    """Round 0."""
    if session.completed is None:
        session.strategy.model = fetch_first_prompts(session)
        validate(session, 0, ["global"])
        session.commit(0)


def fetch_first_prompts(session: Session) -> Arrays:
    """Every site derives the same first prompts from the seed, so one answer serves."""

    def check(found: SiteReply[Hello]) -> None:
        if not found.arrays or not all_finite(found.arrays):
            raise RefusedError(Refusal.MALFORMED)

    query = HelloQuery(**session.heading(), send_first_prompts=True)
    found = collect(
        *(session, "fetching the first prompts", query, {}),
        needed=1,
        invite=lambda: ([site] for site in sorted(session.roster.nodes)),
        check=check,
    )
    if not found.opened:
        raise RunError("No site could make the first prompts.")
    return found.opened[0].arrays


def run_rounds(session: Session) -> None:
    completed = session.completed or 0
    session.observer.started(session.study, completed)
    for number in range(completed + 1, session.study.rounds + 1):
        run_round(session, number, partial(train, session, number))


def run_round(session: Session, number: int, make_model: Callable[[], Training]) -> None:
    """Has the new model validated, and commits it with the round's record."""
    start, traffic = time.monotonic(), session.exchange.traffic.copy()
    training = make_model()
    # A site that missed the training deadline does not get to hold the round up twice.
    silent = [site for site, why in training.found.refused.items() if why == Refusal.NO_REPLY]
    validation = validate(session, number, ["global", "personal"], silent)
    record = records.round_record(session, number, training, validation, time.monotonic() - start)
    record |= session.exchange.traffic - traffic
    session.commit(number, record)
    session.observer.round_finished(record)


def train(session: Session, number: int) -> Training:
    """While too few updates are usable, invites more sites, then waits for absent ones."""
    study, strategy, roster = session.study, session.strategy, session.roster

    def invite() -> Iterator[list[str]]:
        order = roster.shuffled(study.seed, "invitations", number)
        share = max(1, study.sites_per_round(len(order)))
        return (order[start : start + share] for start in range(0, len(order), share))

    def configure(sites: list[str]) -> Iterable[Message]:
        model, config = to_record(strategy.model), ConfigRecord({"sites": sites})
        return strategy.configure_train(number, model, config, session.exchange.grid)

    found = collect(
        *(session, "training", strategy.train_query(number), strategy.model),
        needed=study.min_sites,
        invite=invite,
        configure=configure,
        check=partial(strategy.check_update, number),
    )
    _, metrics = strategy.aggregate_train(number, found.messages.values())
    if metrics is None:
        raise TooFewSitesError(
            f"Round {number} got {len(found.messages)} usable updates and needs {study.min_sites}.",
            session.left_out(found.refused),
        )
    updates, nodes = found.opened, cast(list[int], metrics["clipped"])
    return Training(
        found,
        strategy.mean_measures(updates) if found.attempt else strategy.describe(number, updates),
        # What a reference's sites hand over serves only to fill the run's model file.
        0 if study.spec.reference else sum(array.size for array in strategy.expected().values()),
        cast(float | None, metrics.get("loss")),
        [site for site in found.replies if roster.nodes.get(site) in nodes],
    )


def adopt_given_model(session: Session) -> None:
    """A study of a given model has one round, in which nothing is trained."""
    session.observer.started(session.study, session.completed or 0)
    if not session.completed:
        given = ModelFile.read(session.folder.given_path)
        session.strategy.model = given.prompts
        record = records.round_record(session, 1, Training(Collected()), None, 0)
        session.commit(1, record, given.calibration)
