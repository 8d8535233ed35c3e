"""A site's sums of its frozen features, added up in float64. `queries/sums.py` lays them out."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedprompt.client import inference
from fedprompt.client.data.dataset import Sample, images_of, labelled_images
from fedprompt.client.gate import disclosure
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.gate.release import Answer
from fedprompt.client.inference import BATCH_SIZE
from fedprompt.client.learners.base import Learner, Tensors
from fedprompt.client.model.pooling import pool_cases
from fedprompt.client.privacy import randomness
from fedprompt.client.privacy.counts import patient_weights
from fedprompt.client.site import bad_request, failing_as
from fedprompt.common import migrations
from fedprompt.common.files import storage
from fedprompt.common.files.storage import Arrays
from fedprompt.common.observer import Advanced
from fedprompt.common.queries.sums import (
    MOMENTS,
    MOST_PRIVATE_WEIGHT,
    TEMPERATURES,
    LeaveOutQuery,
    LeaveOutReply,
    SumKind,
    SumQuery,
    SumReply,
    needed_sums,
    sum_shapes,
    triangle_sensitivity,
)
from fedprompt.common.statistics import fixed_point, short_gram
from fedprompt.common.statistics.discriminant import ClassMeans, triangle
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.messages import Failure

# Of a study's epsilon, were it the only release. Training, or the moments, take what is left.
_SHARES: dict[SumKind, float] = {"mean": 0.25, "classes": 0.5, "moments": 1}
# So many images' products are added at a time. With fewer, memory sets the pace.
_CHUNK = 16 * BATCH_SIZE
# One mislabelled image must not choose the model.
_MOST_LOSS = 8.0


def sums(admitted: Admitted, query: SumQuery, given: Arrays) -> Answer:
    site, kind = admitted.site, query.kind
    weights = given.get("class_weights", np.zeros(1))
    most = MOST_PRIVATE_WEIGHT if query.study.is_private else 1
    if kind not in needed_sums(query.study):
        raise bad_request(f"this study has no use for the sums {kind!r}")
    if not 0 <= weights.min() <= weights.max() <= most:
        raise bad_request(f"the classes' weights are not between 0 and {most}")
    scales = given.get("scales", np.ones(1))
    if not short_gram.LEAST_SCALE <= scales.min() <= scales.max() <= short_gram.MOST_SCALE:
        raise bad_request("the features' scales are out of range")
    compute = partial(_sum, admitted, query, given, weights)
    if not admitted.budget:
        return compute()
    folder, digest = site.state_folder / query.study_id, query.digest(given)
    with failing_as(Failure.STATE):
        stored = _stored_answer(folder, kind, digest)
    return stored or site.compute_and_store(digest, compute, partial(_store_answer, folder, digest))


def _sum(admitted: Admitted, query: SumQuery, given: Arrays, weights: Real) -> Answer:
    site, learner, budget, kind = admitted.site, admitted.learner, admitted.budget, query.kind
    samples = admitted.summed or ()
    if (query.fold is None) == bool(query.study.fold_count) or (query.fold or 0) >= (
        query.study.fold_count or 1
    ):
        raise bad_request("this study has no such fold")
    if query.fold is not None:
        samples = [case for case in samples if case.fold == query.fold]
    if kind == "losses":
        held, fewest = admitted.parts["validation"], site.policy.fewest_in_a_sum
        samples = disclosure.without_small_classes(held, learner.task, fewest)
    elif kind == "moments" and not admitted.is_noised:
        members = learner.task.members(learner.task.encode_targets(samples))
        sizes = np.array([len(case.images) or 1 for case in samples], int)
        each = np.repeat(_image_weights(members, weights) / sizes, sizes)
        disclosure.check_image_weights(each, site.policy)
    charge = budget.plan_release(_SHARES[kind]) if budget else None
    advanced = partial(site.observer.advanced, "summing features")
    wanted, spent = query.reply_tensors(admitted.layout), None
    found = sum_features(kind, learner, samples, learner.tensors(given), advanced, wanted)
    if budget and charge:
        found = add_gaussian_noise(found, query, given, charge.noise_multiplier)
        with failing_as(Failure.STATE):
            spent = budget.spend(charge)
    reply = SumReply(
        kind=kind,
        fingerprint=learner.backbone.fingerprint,
        examples=0 if kind == "losses" else admitted.told_size if budget else len(samples),
        widths=learner.summed_widths,
        noise_multiplier=charge.noise_multiplier if charge else None,
        epsilon=spent,
    )
    sent = {name: fixed_point.encode(value) for name, value in found.items()}
    if "scales" in given:
        sent["gram"] = short_gram.encode(found["gram"], given["scales"])
    if "sums" in sent:
        images = len(images_of(samples))
        site.observer.note(f"{query.study.name}: summed the features of {images} images.")
    return Answer(reply, sent)


def _store_answer(folder: Path, digest: str, answer: Answer) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    header = {"query_digest": digest, "reply": answer.reply.model_dump()}
    path = folder / f"sums-{digest}.safetensors"
    storage.write_tensors(path, answer.arrays, header, migrations.SENT_SUMS)


def _stored_answer(folder: Path, kind: SumKind, digest: str) -> Answer | None:
    """Noise cannot be drawn again, so a repeated query gets the sums that were paid for."""
    for path in sorted(folder.glob("sums-*.safetensors")):
        sent, header = storage.read_tensors(path, migrations.SENT_SUMS)
        reply = SumReply.model_validate(header["reply"])
        if reply.kind == kind and header["query_digest"] in (digest, migrations.ANY_QUERY):
            return Answer(reply, sent)
    return None


def leave_out(admitted: Admitted, query: LeaveOutQuery, totals: Arrays) -> Answer:
    """Fits a model to the other sites' sums, and one to this site's. Only their scores leave."""
    site, learner, study = admitted.site, admitted.learner, query.study
    if not study.leaves_one_out or len(query.class_weights) != learner.task.groups:
        raise bad_request("these are not this study's totals")
    weights = np.array(query.class_weights, np.float32)
    advanced = partial(site.observer.advanced, "leaving the site out")
    given = learner.tensors({"class_weights": weights})
    own = sum_features("moments", learner, admitted.summed or (), given, advanced, MOMENTS)
    others = {name: fixed_point.decode(totals[name]) - value for name, value in own.items()}
    classifiers = []
    for each in (others, own):
        means, widths = ClassMeans.of(each["counts"], each["sums"]), learner.summed_widths
        (matrix,), (bias,) = learner.task.fit_lda(
            means, each["gram"], weights.astype(float), [query.shrinkage], widths
        )
        model = learner.tensors({"weights": matrix.astype("f"), "bias": bias.astype("f")})
        if query.zero_shot_weight:
            model["weights"] += query.zero_shot_weight * learner.first_prompts()["weights"]
        classifiers.append(learner.classifier(model, study.classes))
    test = admitted.parts["test"]
    without, alone = (
        disclosure.headline(each, test, learner.task, site.policy, admitted.gives_exact_counts)
        for each in inference.confusions(learner, classifiers, test, study.classes, advanced)
    )
    return Answer(LeaveOutReply(without=without, alone=alone), {})


def sum_features(
    kind: SumKind,
    learner: Learner,
    samples: Sequence[Sample],
    given: Tensors,
    advanced: Advanced,
    wanted: Collection[str] | None = None,
) -> dict[str, Real]:
    """The tensors of `sum_shapes`, or the `wanted` ones of them, without noise.

    A case's images together weigh 1. The products are those of single images, which tell the
    covariance far better than a few cases' means. Under privacy the features are clipped first,
    and it is a patient's images that together weigh 1.
    """
    given = {name: value.double() for name, value in given.items()}
    if kind == "losses":
        return {
            "losses": _losses(learner, _features(learner, samples, advanced), given).cpu().numpy()
        }
    sizes = np.array([len(case.images) or 1 for case in samples], int)
    zeros = torch.zeros((), dtype=torch.float64, device=learner.backbone.device.kind).new_zeros
    groups, width = learner.task.groups, learner.summed_width
    counts, total, by_group = zeros(groups), zeros(width), zeros(groups, width)
    wanted = wanted or sum_shapes(kind, learner.study, width)
    gram = zeros(width, width) if "gram" in wanted else None
    spread = {name: zeros(shape) for name, shape in short_gram.spread_shapes(width).items()}
    later = patient_weights(samples) if learner.study.is_private else np.ones(len(samples))
    later = np.repeat(later / sizes, sizes)
    for features, targets in _features(learner, labelled_images(samples), advanced):
        shares, later = np.split(later, [len(features)])
        if learner.study.is_private:
            features = _clip((features - given.get("centre", 0)) / given.get("radius", 1))
        members = learner.task.members(targets.cpu().numpy())
        counts += features.new_tensor(shares @ members)
        total += (features * features.new_tensor(shares[:, None])).sum(0)
        by_group += features.new_tensor(shares * members.T) @ features
        if kind == "moments":
            own = _image_weights(members, given["class_weights"].cpu().numpy())
            weights = features.new_tensor(shares * own)
            spread["weight"] += weights.sum()
            spread["weighted_sum"] += weights @ features
            spread["weighted_squares"] += weights @ features.square()
            if gram is not None:
                gram.addmm_(features.T * weights, features)
    found = {"counts": counts, "sum": total, "sums": by_group} | spread
    arrays = {name: value.cpu().numpy() for name, value in found.items() if name in wanted}
    return arrays if gram is None else arrays | {"gram": gram.cpu().numpy()[triangle(width)]}


def add_gaussian_noise(
    exact: dict[str, Real], query: SumQuery, given: Arrays, multiplier: float
) -> dict[str, Real]:
    deviations = query.sensitivities(given)
    if "gram" in exact:
        deviations["gram"] = deviations["gram"] * triangle_sensitivity(exact["sums"].shape[1])
    return {
        name: value + randomness.gaussian(multiplier, *value.shape) * deviations[name]
        for name, value in exact.items()
    }


def _image_weights(members: np.ndarray, group_weights: np.ndarray) -> np.ndarray:
    """An image's weight in the Gram matrix is the least of its groups' weights."""
    return np.asarray(np.where(members, group_weights, np.inf).min(1))


def _features(
    learner: Learner, samples: Sequence[Sample], advanced: Advanced
) -> Iterator[tuple[Tensor, Tensor]]:
    """(cases, width) and the cases' targets, in chunks."""
    held: list[Tensor] = []
    start = done = 0
    for batch in inference.batches(learner, samples, advanced):
        with torch.no_grad():
            held.append(pool_cases(batch, learner.summed_features).double())
        done += len(batch)
        if done - start >= _CHUNK or done == len(samples):
            targets = learner.task.target_tensor(samples[start:done])
            yield torch.cat(held), learner.backbone.device.put(targets)
            held, start = [], done


def _clip(features: Tensor) -> Tensor:
    """What is not finite counts for nothing, or one image would mark the whole sum."""
    lengths: Tensor = torch.linalg.vector_norm(features, dim=1, keepdim=True)
    return (features / lengths.clamp(min=1)).nan_to_num(0, 0, 0)


def _losses(learner: Learner, chunks: Iterator[tuple[Tensor, Tensor]], given: Tensors) -> Tensor:
    weights, bias = given["weights"], given["bias"]
    total = weights.new_zeros(len(weights), len(TEMPERATURES))
    for features, targets in chunks:
        logits = features @ weights.mT + bias[:, None]  # (candidates, images, classes)
        for index, temperature in enumerate(TEMPERATURES):
            total[:, index] += learner.task.weighted_loss(
                logits / temperature, targets, given["class_weights"], _MOST_LOSS
            )
    return total
