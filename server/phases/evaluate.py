"""Has the sites score the model on their validation images, and at the end on their test images."""

from collections.abc import Collection, Iterable, Sequence

from flwr.app import ConfigRecord, Message

from fedprompt.common.queries.evaluation import MODEL_KINDS, ModelKind
from fedprompt.common.statistics.evidence.assessing import Record
from fedprompt.common.wire.messages import to_record
from fedprompt.server import records, warnings
from fedprompt.server.collect import collect
from fedprompt.server.phases.evidence import gather_evidence
from fedprompt.server.records import Evaluation
from fedprompt.server.run_folder import lacks_evidence
from fedprompt.server.session import Session, TooFewSitesError


def validate(
    session: Session, number: int, models: Sequence[ModelKind], skipped: Collection[str] = ()
) -> Evaluation | None:
    """Ends a round, with scores if the strategy wants any."""
    study, strategy = session.study, session.strategy
    if not strategy.wants_validation(number):
        strategy.end_round(number, None)
        return None
    # The same sites every round, so that one round's score compares with the next.
    panel = session.roster.shuffled(study.seed, "validation")[: study.validation_sites]
    sites = {*panel, *(session.count_roster("validation") or ())} & session.roster.nodes.keys()
    result = evaluate(session, number, sites - {*skipped}, models)
    metrics = strategy.aggregate_evaluate(number, result.found.messages.values())
    first = 0 if study.validation_period == 1 else min(study.validation_period, study.rounds)
    scores = {"balanced_accuracy": metrics.get("balanced_accuracy") if metrics else None}
    if number == first and (warning := warnings.of_first_validation(study, scores)):
        session.note(warning)
    return result


def test(session: Session) -> None:
    """A study that is submitted again is scored again. The summary that lacks fewer sites stays."""
    study, folder = session.study, session.folder
    session.handshake.wait_for(session.roster.members, study.join_timeout)
    session.handshake.greet_new_nodes()
    models: Sequence[ModelKind] = ("global", "zero_shot") if study.given_model else MODEL_KINDS
    result = evaluate(session, study.rounds, session.roster.members, models, is_test=True)
    is_withheld = any(reply.is_withheld for reply in result.found.replies.values())
    is_noised = result.noise_multiplier is not None
    if not result.pooled("global").cells and not is_withheld and not is_noised:
        raise TooFewSitesError("No site scored the model.", session.left_out(result.found.refused))
    summary, earlier = records.summary(session, result), folder.summary()
    is_incomplete = bool(earlier and (lacks_evidence(earlier) or folder.has_lost_evidence(earlier)))
    if not earlier or len(summary["missing"]) < len(earlier["missing"]) + is_incomplete:
        found: Record = {"pooled": None, "sites": {}, "missing": {}, "calibration": None}
        if not is_noised:  # Clinical scores get no noise, so such sites do not give them.
            found = gather_evidence(session, result.found.replies, bool(result.found.attempt))
        folder.write_evidence(found)
        summary = records.with_evidence(summary, found) | {"notes": session.info.notes}
        folder.write_summary(summary | {"warnings": warnings.of_summary(study, summary)})


def evaluate(
    session: Session,
    number: int,
    sites: Collection[str],
    models: Sequence[ModelKind],
    *,
    is_test: bool = False,
) -> Evaluation:
    """As in training, it waits for absent sites while fewer than `min_sites` have answered."""
    strategy, query = session.strategy, session.strategy.evaluate_query(number, models, is_test)

    def configure(some: list[str]) -> Iterable[Message]:
        model = to_record(session.scored_model())
        config = ConfigRecord({"sites": some, "test": is_test, "models": list[str](models)})
        return strategy.configure_evaluate(number, model, config, session.exchange.grid)

    roster = session.count_roster(query.part)
    found = collect(
        *(session, f"scoring {query.part} images", query, session.scored_model()),
        sites=list(sites),
        needed=min(session.study.min_sites, len(sites)),
        configure=configure,
        check=strategy.check_evaluation,
        mask_among=roster if roster and roster.keys() <= {*sites} else None,
    )
    return Evaluation(found)
