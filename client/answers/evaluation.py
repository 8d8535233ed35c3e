"""A site's answers to the queries that score a model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fedprompt.client import inference
from fedprompt.client.answers.local_scores import keep_own_scores
from fedprompt.client.answers.noised_scores import noised_reply
from fedprompt.client.answers.training import local_state, received
from fedprompt.client.data.dataset import Sample
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.gate.disclosure import count_patients, headline, in_round_numbers
from fedprompt.client.gate.release import Answer
from fedprompt.client.inference import build_cases, model_outputs
from fedprompt.client.learners.base import to_arrays
from fedprompt.client.site import SiteError, bad_request, failing_as
from fedprompt.client.snapshots import model_path, outputs_digest, outputs_path
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError
from fedprompt.common.files import storage
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.evaluation import (
    EvaluateQuery,
    EvaluateReply,
    OwnScores,
    ScoreQuery,
    ScoreReply,
    SiteScoresQuery,
    SiteScoresReply,
)
from fedprompt.common.settings.loading import amend
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence.assessing import assess
from fedprompt.common.statistics.evidence.cases import Cases
from fedprompt.common.statistics.evidence.coarse import (
    coarse_answer,
    round_size,
    round_table,
    without_small_classes,
)
from fedprompt.common.wire.messages import Failure, HeldOut, digests


def evaluate(admitted: Admitted, query: EvaluateQuery, model: Arrays) -> Answer:
    site, learner, classes = admitted.site, admitted.learner, query.study.classes
    samples, got = admitted.parts[query.part], received(admitted, query, model)
    kinds = [kind for kind in query.models if kind != "zero_shot" or learner.backbone.has_text]
    classifiers = []
    for kind in kinds:
        if kind == "zero_shot":
            classifiers.append(inference.zero_shot_classifier(learner, classes))
        elif query.study.fold_count:
            classifiers.append(inference.out_of_fold_classifier(learner, got.prompts))
            final = {name: stack[-1] for name, stack in model.items()}
            _keep_models(admitted, query, final, final)
        elif kind == "personal":
            prompts = learner.personal_prompts(local_state(admitted, query), got)
            if query.study.has_personal_prior:  # Under privacy, even asking for the counts costs.
                counts, size = admitted.told_counts(), admitted.told_size
                prompts = inference.personal_model(learner, prompts, counts, size)
            classifiers.append(inference.model_classifier(learner, prompts))
            _keep_models(admitted, query, model, to_arrays(prompts))
        else:
            classifiers.append(inference.model_classifier(learner, got.prompts))
    if admitted.budget and site.has_policy:
        by_kind = dict(zip(kinds, classifiers, strict=True))
        return Answer(noised_reply(admitted, admitted.budget, query, model, by_kind), {})
    advanced = partial(site.observer.advanced, f"round {query.round}, scoring")
    found = inference.confusions(learner, classifiers, samples, classes, advanced)
    confusions = dict(zip(kinds, found, strict=True))
    cells = {kind: each.cells for kind, each in confusions.items()}
    swapped = keep_own_scores(admitted, query, confusions)
    reply = EvaluateReply(round=query.round, confusions=cells, swapped=swapped)
    if query.masking or not admitted.gives_exact_counts:
        scores = {
            k: headline(c, samples, learner.task, site.policy, False) for k, c in confusions.items()
        }
        if scores := {kind: each for kind, each in scores.items() if each}:
            reply = reply.model_copy(update={"scores": scores, "images": round_size(len(samples))})
    return Answer(reply, {})


def _keep_models(admitted: Admitted, query: EvaluateQuery, shared: Arrays, own: Arrays) -> None:
    site, folder = admitted.site, admitted.site.state_folder / query.study_id
    if not site.keeps_models:
        return
    study = amend(query.study, {"backbone.fingerprint": admitted.learner.backbone.fingerprint})
    with failing_as(Failure.STATE):
        folder.mkdir(mode=0o700, exist_ok=True)
        for is_personal, prompts in ((True, own), (False, shared)):
            model = ModelFile(prompts, study, query.codebook, query.round, study_id=query.study_id)
            model.write(model_path(folder, is_personal))


def score(admitted: Admitted, query: ScoreQuery, given: Arrays) -> Answer:
    site, task, question = admitted.site, admitted.learner.task, query.question
    policy, samples = site.policy, admitted.parts[query.part]
    if query.study.is_private and query.part != "test":
        raise bad_request("a private study may not be calibrated")
    if (query.is_coarse or question.kind == "signals") and query.part != "validation":
        raise bad_request("only validation images serve a calibration")
    if query.is_coarse and (question.subgroups or question.kind == "moments"):
        raise bad_request("a calibration needs no subgroups and no intervals")
    if not query.masking:
        policy.check_histograms()
    if query.is_coarse:
        samples = in_round_numbers(samples, task, policy.min_count)
    model = given if question.kind == "cases" else None
    cases = _cases(admitted, query.round, query.part, samples, model, question.calibration)
    # A site that withholds its histograms adds zeros to a masked sum.
    gives = not query.masking or site.name in query.masking.givers("histograms")
    patients = count_patients(samples)
    can_sum = patients >= policy.fewest_in_a_sum and len(samples) >= policy.min_summed_images
    # A fold's sums hold the patients whom rounding leaves out here, and the difference is theirs.
    shows_difference = query.is_coarse and bool(query.study.fold_count)
    can_sum = can_sum and not shows_difference
    # A masked total to which some sites add nothing can be one site's own.
    offers = question.kind == "cases" and query.part == "validation" and not shows_difference
    offers = offers and (can_sum or not query.masking) and admitted.offers_projections()
    if not gives or (question.kind == "signals" and not can_sum):
        cases = cases.only(cases.patients < 0)
    if query.is_coarse:
        sums = coarse_answer(cases, question, given, policy.min_count)
    else:
        sums = cases.answer(question, given)
    reply = ScoreReply(kind=question.kind, offers_features=offers or not gives)
    return Answer(reply, {name: fixed_point.encode(value) for name, value in sums.items()})


def site_scores(admitted: Admitted, query: SiteScoresQuery, model: Arrays) -> Answer:
    """It also gives the site's copy of the model its calibration."""
    site, task, calibration = admitted.site, admitted.learner.task, query.calibration
    policy, samples = site.policy, admitted.parts["test"]
    policy.check_histograms()
    cases = _cases(admitted, query.round, "test", samples, model, calibration)
    if (kept := model_path(site.state_folder / query.study_id, False)).exists():
        with failing_as(Failure.STATE):
            replace(ModelFile.read(kept), calibration=calibration).write(kept)
    calibration = calibration.as_scored(query.study.fold_count) if calibration else None
    point = calibration and calibration.operating_point
    tables: list[OwnScores | None] = []
    for table in assess(cases.answer, task, calibration, query.subgroups).tables if samples else ():
        is_told = table.patients[-1] >= policy.min_count
        if not admitted.gives_exact_counts:
            table = without_small_classes(table, task, policy.min_count)
            table = round_table(table, cases.fewest, point.index if point else None)
        tables.append(OwnScores.of(table) if is_told else None)
    return Answer(SiteScoresReply(tables=tables), {})


def _cases(
    admitted: Admitted,
    number: int,
    part: HeldOut,
    samples: Sequence[Sample],
    model: Arrays | None,
    calibration: Calibration | None,
) -> Cases:
    """Only the first question brings the model, so its outputs stay on disk for the others."""
    site, learner = admitted.site, admitted.learner
    if calibration and not calibration.fits(len(learner.task.classes)):
        raise bad_request("the calibration is of other classes")
    path = outputs_path(site.state_folder / admitted.query.study_id, part)
    header: dict[str, Any] = {"of": outputs_digest(number, (sample.name for sample in samples))}
    found: Arrays = {}
    stored: dict[str, Any] = {}
    with failing_as(Failure.STATE), suppress(DamagedError):
        if path.exists():
            found, stored = storage.read_tensors(path, migrations.SENT_SCORES)
    header["model"] = stored.get("model") if model is None else digests(model)
    if stored != header:
        if model is None:
            raise SiteError(Failure.DATA) from ValueError("the images changed during the scoring")
        classifier = inference.scored_classifier(learner, learner.tensors(model))
        advanced = partial(site.observer.advanced, "scoring")
        found = model_outputs(learner, classifier, samples, advanced)
        with failing_as(Failure.STATE):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_tensors(path, found, header, migrations.SENT_SCORES)
    cases, policy = build_cases(found, samples, learner.task), site.policy
    fewest = max(policy.min_subgroup, policy.min_count)
    return replace(cases, fewest=fewest, reported=policy.reported_subgroups)
