"""A site's answers to the questions of `common/statistics/evidence/questions.py`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fedprompt.client.answers import checked
from fedprompt.client.data.dataset import Sample
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.inference import build_cases, model_outputs
from fedprompt.client.site import SiteError, failing_as
from fedprompt.client.snapshots import model_path
from fedprompt.common import migrations
from fedprompt.common.files import storage
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.evidence.assessing import assess
from fedprompt.common.statistics.evidence.questions import MOST_EDGES
from fedprompt.common.wire.messages import Failure, OwnScores, ScoreReply, ScoreRequest


def score(admitted: Admitted, request: ScoreRequest, arrays: Arrays) -> tuple[ScoreReply, Arrays]:
    """The first question brings the model. Its outputs stay on disk, as any may be repeated."""
    site, learner, question = admitted.site, admitted.learner, request.question
    policy, samples = site.policy, admitted.parts[request.part]
    if request.study.is_private and request.part != "test":
        problem = ValueError("a private study may not be calibrated")
        raise SiteError(Failure.BAD_REQUEST) from problem
    if question.kind == "signals" and request.part != "validation":
        raise SiteError(Failure.BAD_REQUEST) from ValueError("only validation images are summed")
    gives = not request.masking or site.name in request.masking.givers("histograms")
    if not request.masking:
        policy.check_histograms()
    folder, classes = site.state_folder / request.study_id, len(request.study.classes)
    path = folder / "cases.safetensors"
    if (calibration := question.calibration) and not calibration.fits(classes):
        raise SiteError(Failure.BAD_REQUEST) from ValueError("the calibration is of other classes")
    if question.kind == "cases":
        prompts = checked(arrays, learner, learner.shapes)
        classifier = learner.classifier(prompts, request.study.classes)
        found = model_outputs(
            learner, classifier, samples, partial(site.observer.advanced, "scoring")
        )
        with failing_as(Failure.STATE):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_tensors(
                path, found, {"of": _digest(request, samples)}, migrations.SENT_SCORES
            )
    edges = min(arrays["edges"].shape[-1], MOST_EDGES) if "edges" in arrays else 0
    if question.kind != "cases":
        checked(arrays, learner, question.asked_shapes(classes, edges))
        with failing_as(Failure.STATE):
            found, header = storage.read_tensors(path, migrations.SENT_SCORES)
        if header["of"] != _digest(request, samples):
            raise SiteError(Failure.DATA) from ValueError("the images changed during the scoring")
    cases = build_cases(found, samples, learner.task)
    cases = replace(cases, fewest=policy.min_subgroup, reported=policy.reported_subgroups)
    can_sum = (
        len({*cases.patients}) >= policy.fewest_in_a_sum
        and len(samples) >= policy.min_summed_images
    )
    if not gives or (question.kind == "signals" and not can_sum):
        cases = cases.only(cases.patients < 0)
    sums, own = cases.answer(question, arrays), None
    if question.kind == "moments" and len(cases.targets):
        own = OwnScores.of(assess(cases.answer, learner.task, calibration).tables[0])
    if question.kind == "moments" and (kept := model_path(folder, False)).exists():
        with failing_as(Failure.STATE):
            replace(ModelFile.read(kept), calibration=calibration).write(kept)
    # A masked total to which some sites add nothing can be one site's own.
    may_sum = question.kind == "cases" and request.part == "validation"
    offers = may_sum and (can_sum or not request.masking) and admitted.offers_projections()
    offers = offers or not gives
    reply = ScoreReply(kind=question.kind, offers_features=offers, own=own)
    return reply, {name: fixed_point.encode(value) for name, value in sums.items()}


def _digest(request: ScoreRequest, samples: Sequence[Sample]) -> str:
    listed = [request.round, request.part, [sample.name for sample in samples]]
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()
