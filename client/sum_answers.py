"""A site's answer to a request for sums of features."""

from functools import partial

from fedprompt.client import summing
from fedprompt.client.answers import checked, request_digest
from fedprompt.client.gate import disclosure
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.learners.base import Tensors
from fedprompt.client.site import failing_as
from fedprompt.common import migrations
from fedprompt.common.files import storage
from fedprompt.common.files.storage import Arrays
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.feature_sums import (
    MOST_CANDIDATES,
    MOST_PRIVATE_WEIGHT,
    SumKind,
    asked_shapes,
)
from fedprompt.common.wire.messages import Failure, SumReply, SumRequest

# Of a study's epsilon, were it the only release. Training, or the moments, take what is left.
_SHARES: dict[SumKind, float] = {"mean": 0.25, "classes": 0.5, "moments": 1}


def sums(admitted: Admitted, request: SumRequest, arrays: Arrays) -> tuple[SumReply, Arrays]:
    site, learner, budget, kind = admitted.site, admitted.learner, admitted.budget, request.kind
    given = _checked(admitted, request, arrays)
    # Noise cannot be drawn again, so a private reply is kept.
    name = f"sums-{request_digest(request, arrays)}.safetensors"
    path = site.state_folder / request.study_id / name
    if budget and path.exists():
        with failing_as(Failure.STATE):
            sent, header = storage.read_tensors(path, migrations.SENT_SUMS)
            return SumReply.model_validate(header), sent

    if kind == "losses":
        held, fewest = admitted.parts["validation"], site.policy.fewest_in_a_sum
        samples = disclosure.without_small_classes(held, learner.task, fewest)
    else:
        samples = disclosure.summable(admitted.parts["train"], request.study, site.policy)
    if kind == "moments" and not (learner.task.is_multi or site.policy.trusts_noise(request.study)):
        counts = learner.task.label_counts(samples)
        disclosure.check_class_weights(arrays["class_weights"], counts, site.policy)
    charge = budget.plan_release(_SHARES[kind]) if budget else None
    advanced = partial(site.observer.advanced, "summing features")
    found, spent = summing.summed(kind, learner, samples, given, advanced), None
    if budget and charge:
        weights = arrays["class_weights"].astype(float) if kind == "moments" else None
        found = summing.noised(found, weights, charge.noise_multiplier)
        with failing_as(Failure.STATE):
            spent = budget.spend(charge)
    reply = SumReply(
        kind=kind,
        fingerprint=learner.backbone.fingerprint,
        examples=0 if kind == "losses" else len(samples),
        widths=learner.summed_widths,
        noise_multiplier=charge.noise_multiplier if charge else None,
        epsilon=spent,
    )
    sent = {name: fixed_point.encode(value) for name, value in found.items()}
    if budget:
        with failing_as(Failure.STATE):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            storage.write_tensors(path, sent, reply.model_dump(), migrations.SENT_SUMS)
    if kind in ("classes", "moments"):
        site.observer.note(f"{request.study.name}: summed the features of {len(samples)} images.")
    return reply, sent


def _checked(admitted: Admitted, request: SumRequest, arrays: Arrays) -> Tensors:
    study, learner = request.study, admitted.learner
    candidates = min(len(arrays.get("bias", ())), MOST_CANDIDATES)
    sizes = (learner.task, learner.summed_width, candidates)
    given = checked(arrays, learner, asked_shapes(request.kind, *sizes, study.is_private))
    with failing_as(Failure.BAD_REQUEST):
        if request.kind not in _kinds(study):
            raise ValueError(f"this study has no use for the sums {request.kind!r}")
        weights, most = given.get("class_weights"), MOST_PRIVATE_WEIGHT if study.is_private else 1
        if weights is not None and not 0 <= weights.min() <= weights.max() <= most:
            raise ValueError(f"the classes' weights are not between 0 and {most}")
    return given


def _kinds(study: Study) -> list[SumKind]:
    """Validation images get no noise, so a private study may choose nothing on them."""
    if study.spec.sums_features:
        return ["mean", "moments"] if study.is_private else ["moments", "losses"]
    if study.anchors == "measured":
        return ["mean", "classes"] if study.is_private else ["classes"]
    return []
