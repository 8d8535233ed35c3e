"""A site's answers to the queries that score a model."""

import hashlib
import json
from dataclasses import replace
from functools import partial

from fedprompt.client import inference
from fedprompt.client.answers.training import local_state, received
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.gate.disclosure import headline
from fedprompt.client.gate.release import Answer
from fedprompt.client.inference import build_cases, model_outputs
from fedprompt.client.learners.base import to_arrays
from fedprompt.client.site import SiteError, bad_request, failing_as
from fedprompt.client.snapshots import model_path
from fedprompt.common import migrations
from fedprompt.common.files import storage
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.evaluation import (
    EvaluateQuery,
    EvaluateReply,
    OwnScores,
    ScoreQuery,
    ScoreReply,
)
from fedprompt.common.settings.loading import amend
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.evidence.assessing import assess
from fedprompt.common.wire.messages import Failure


def evaluate(admitted: Admitted, query: EvaluateQuery, model: Arrays) -> Answer:
    site, learner, classes = admitted.site, admitted.learner, query.study.classes
    samples, got = admitted.parts[query.part], received(admitted, query, model)
    kinds = [kind for kind in query.models if kind != "zero_shot" or learner.backbone.has_text]
    classifiers = []
    for kind in kinds:
        if kind == "zero_shot":
            classifiers.append(inference.zero_shot_classifier(learner, classes))
        elif kind == "personal":
            prompts = learner.personal_prompts(local_state(admitted, query), got)
            classifiers.append(learner.classifier(prompts, classes))
            _keep_models(admitted, query, model, to_arrays(prompts))
        else:
            classifiers.append(learner.classifier(got.prompts, classes))
    advanced = partial(site.observer.advanced, f"round {query.round}, scoring")
    found = inference.confusions(learner, classifiers, samples, classes, advanced)
    confusions = dict(zip(kinds, found, strict=True))
    if query.masking and query.part == "test" and "global" in confusions and samples:
        own = learner.task.scores(confusions["global"])["balanced_accuracy"] or 0
        site.observer.note(f"{query.study.name}: balanced accuracy at this site {own:.1%}.")
    is_counted = site.policy.allows(count for each in found for count in each.disclosed())
    scores = {
        kind: headline(c, learner.task, site.policy, is_counted) for kind, c in confusions.items()
    }
    reply = EvaluateReply(
        round=query.round,
        confusions={kind: each.cells for kind, each in confusions.items()} if is_counted else None,
        scores={k: v for k, v in scores.items() if v and (query.masking or not is_counted)},
    )
    return Answer(reply, {})


def _keep_models(admitted: Admitted, query: EvaluateQuery, shared: Arrays, own: Arrays) -> None:
    site, folder = admitted.site, admitted.site.state_folder / query.study_id
    if not site.keeps_models:
        return
    study = amend(query.study, {"backbone.fingerprint": admitted.learner.backbone.fingerprint})
    with failing_as(Failure.STATE):
        folder.mkdir(mode=0o700, exist_ok=True)
        for is_personal, prompts in ((True, own), (False, shared)):
            model = ModelFile(prompts, study, query.codebook, query.round)
            model.write(model_path(folder, is_personal))


def score(admitted: Admitted, query: ScoreQuery, given: Arrays) -> Answer:
    site, task, question = admitted.site, admitted.learner.task, query.question
    policy, samples, calibration = site.policy, admitted.parts[query.part], question.calibration
    if query.study.is_private and query.part != "test":
        raise bad_request("a private study may not be calibrated")
    if question.kind == "signals" and query.part != "validation":
        raise bad_request("only validation images are summed")
    if calibration and not calibration.fits(len(task.classes)):
        raise bad_request("the calibration is of other classes")
    if not query.masking:
        policy.check_histograms()
    cases = build_cases(_outputs(admitted, query, given), samples, task)
    cases = replace(cases, fewest=policy.min_subgroup, reported=policy.reported_subgroups)
    # A site that withholds its histograms adds zeros to a masked sum.
    gives = not query.masking or site.name in query.masking.givers("histograms")
    patients = len({*cases.patients})
    can_sum = patients >= policy.fewest_in_a_sum and len(samples) >= policy.min_summed_images
    if not gives or (question.kind == "signals" and not can_sum):
        cases = cases.only(cases.patients < 0)
    sums, own = cases.answer(question, given), None
    if question.kind == "moments":
        if len(cases.targets):
            own = OwnScores.of(assess(cases.answer, task, calibration).tables[0])
        if (kept := model_path(site.state_folder / query.study_id, False)).exists():
            with failing_as(Failure.STATE):
                replace(ModelFile.read(kept), calibration=calibration).write(kept)
    # A masked total to which some sites add nothing can be one site's own.
    offers = question.kind == "cases" and query.part == "validation"
    offers = offers and (can_sum or not query.masking) and admitted.offers_projections()
    reply = ScoreReply(kind=question.kind, offers_features=offers or not gives, own=own)
    return Answer(reply, {name: fixed_point.encode(value) for name, value in sums.items()})


def _outputs(admitted: Admitted, query: ScoreQuery, given: Arrays) -> Arrays:
    """The first question brings the model. Its outputs stay on disk, as any may be repeated."""
    site, learner, samples = admitted.site, admitted.learner, admitted.parts[query.part]
    path = site.state_folder / query.study_id / "cases.safetensors"
    listed = json.dumps([query.round, query.part, [sample.name for sample in samples]])
    header = {"of": hashlib.sha256(listed.encode()).hexdigest()}
    if query.question.kind == "cases":
        classifier = learner.classifier(learner.tensors(given), query.study.classes)
        found = model_outputs(
            learner, classifier, samples, partial(site.observer.advanced, "scoring")
        )
        with failing_as(Failure.STATE):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_tensors(path, found, header, migrations.SENT_SCORES)
        return found
    with failing_as(Failure.STATE):
        found, stored = storage.read_tensors(path, migrations.SENT_SCORES)
    if stored != header:
        raise SiteError(Failure.DATA) from ValueError("the images changed during the scoring")
    return found
