"""Has the sites score the model on their validation images, and at the end on their test images."""

from collections.abc import Collection, Sequence

from flwr.app import ConfigRecord, Message

from fedprompt.common.wire.messages import MODEL_KINDS, ModelKind, to_record
from fedprompt.server import records, warnings
from fedprompt.server.phases import evidence, masked
from fedprompt.server.run_folder import lacks_evidence
from fedprompt.server.session import Session, TooFewSitesError
from fedprompt.strategies.results import Evaluation


def validate(
    session: Session, number: int, models: Sequence[ModelKind], skipped: Collection[str] = ()
) -> Evaluation | None:
    if not session.strategy.wants_validation(number):
        return None
    # The same sites every round, so that one round's score compares with the next.
    study = session.study
    panel = session.roster.shuffled(study.seed, "validation")[: study.validation_sites]
    result = evaluate(session, number, {*panel} - {*skipped}, models)
    if number == (
        0 if study.validation_period == 1 else min(study.validation_period, study.rounds)
    ):
        scores = study.prediction_task.scores(result.pooled["global"])
        if warning := warnings.of_first_validation(study, scores):
            session.note(warning)
    return result


def test(session: Session) -> None:
    """A study that is submitted again is scored again. The summary that lacks fewer sites stays."""
    study, folder = session.study, session.folder
    session.handshake.wait_for(session.roster.members, study.join_timeout)
    session.handshake.greet_new_nodes()
    models: Sequence[ModelKind] = ("global", "zero_shot") if study.given_model else MODEL_KINDS
    result = evaluate(session, study.rounds, session.roster.members, models, is_test=True)
    if not result.pooled["global"].cells and not result.withheld:
        raise TooFewSitesError("No site scored the model.", session.left_out(result.refused))
    summary, earlier = records.summary(session, result), folder.summary()
    if earlier is None or len(summary["missing"]) < len(earlier["missing"]) + lacks_evidence(
        earlier
    ):
        found = evidence.run(session, result.replies)
        folder.write_evidence(found)
        folder.write_summary(records.with_evidence(summary, found) | {"notes": session.info.notes})


def evaluate(
    session: Session,
    number: int,
    sites: Collection[str],
    models: Sequence[ModelKind],
    *,
    is_test: bool = False,
) -> Evaluation:
    """As in training, it waits for absent sites while fewer than `min_sites` have answered."""
    study, strategy, handshake = session.study, session.strategy, session.handshake
    if study.secure_aggregation:
        return masked.evaluate(session, number, models, is_test)
    replies: dict[str, Message | None] = {}
    unanswered, task = set(sites), f"scoring {'test' if is_test else 'validation'} images"

    def ask() -> bool:
        here = session.largest_first(sorted(unanswered & session.roster.nodes.keys()))
        config = ConfigRecord({"sites": here, "test": is_test, "models": list[str](models)})
        model = to_record(strategy.model)
        requests = strategy.configure_evaluate(number, model, config, session.exchange.grid)
        replies.update(session.ask(task, here, requests))
        unanswered.difference_update(site for site in here if replies[site] is not None)
        return not unanswered or len(sites) - len(unanswered) >= study.min_sites

    def may_return() -> bool:
        return bool(unanswered.intersection(handshake.absent()))

    if not ask():
        any(ask() for _ in handshake.attempts(study.round_timeout, may_return))
    return strategy.evaluated(number, replies)
