"""Tells when a model has failed though its study has not, and what to try."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from fedprompt.common.errors import listing
from fedprompt.common.methods.spec import Capability
from fedprompt.common.settings.study import Study

# A score is near chance until it has come this share of the way to 100%.
_NEAR = 0.15


def of_summary(study: Study, summary: Mapping[str, Any]) -> list[str]:
    found = list(_failings(study, summary))
    swaps = [
        "At {}, the labels {!r} and {!r} look swapped: the model mostly takes each for the other "
        "there. Check that this site uses its labels in the same way as the others.".format(
            site, *own["swapped"]
        )
        for site, own in summary["sites"].items()
        if own.get("swapped")
    ]
    return (
        swaps
        + list(_left_out_of_folds(study, summary))
        + ([*found, f"What to try: {'; '.join(_remedies(study))}."] if found else [])
    )


def _left_out_of_folds(study: Study, summary: Mapping[str, Any]) -> Iterator[str]:
    counts = zip(study.classes, summary.get("train_counts") or (), strict=False)
    tested = {name: own["images"] for name, own in summary["per_class"].items()}
    short = [f"{name} ({n} of {tested[name]})" for name, n in counts if n < tested.get(name, 0)]
    if study.fold_count and short and not summary.get("mean_of_sites"):
        yield (
            f"Only some cases were trained on: {listing(short)}. A site leaves out a class that "
            "has too few patients in a fold, so fewer folds would keep more."
        )


def of_first_validation(study: Study, scores: Mapping[str, Any]) -> str | None:
    if (
        study.anchors != "text"
        or Capability.TEXT not in study.spec.requires
        or not study.spec.trains
    ):
        return None
    score, chance = scores["balanced_accuracy"], study.prediction_task.chance
    if score is None or not _is_near_chance(score, chance):
        return None
    other = 'anchors = "measured" or ' if study.spec.takes_measured_anchors else ""
    return (
        "The backbone does not recognise these classes from their names or descriptions. The "
        f"first validation has a balanced accuracy of {score:.0%}, and chance is {chance:.0%}. If "
        f"training does not make up for that, try {other}--method oneshot, where sites allow sums "
        "of features."
    )


def _failings(study: Study, summary: Mapping[str, Any]) -> Iterator[str]:
    score, chance = summary["balanced_accuracy"], study.prediction_task.chance
    if score is None:  # No site sent counts.
        own = (
            site.get("global", {}).get("balanced_accuracy") for site in summary["sites"].values()
        )
        told = [each for each in own if each is not None]
        score = fmean(told) if told else None
    if score is not None and _is_near_chance(score, chance):
        yield (
            f"The model is near chance: its balanced accuracy is {score:.1%}, and guessing gives "
            f"{chance:.1%}."
        )
    elif (limits := (summary.get("intervals") or {}).get("auroc")) and _is_near_chance(
        limits[0], 0.5
    ):
        yield (
            f"The model may be near chance: the 95% interval of its AUROC is {limits[0]:.2f} to "
            f"{limits[1]:.2f}, and guessing gives 0.5."
        )
    untrained = summary["zero_shot"]["balanced_accuracy"]
    if score is not None and untrained is not None and round(score, 3) < round(untrained, 3):
        yield (
            f"The model is worse than the untrained backbone: its balanced accuracy is "
            f"{score:.1%}, and zero-shot has {untrained:.1%}."
        )
    predicted = {study.classes[guess] for _, guess, _ in summary["confusion"]}
    predicted |= {name for name, own in summary["per_class"].items() if own["recall"]}
    counts = zip(study.classes, summary.get("train_counts") or (), strict=False)
    expected = {*summary["per_class"], *(name for name, count in counts if not count)}
    if summary["per_class"] and (never := [n for n in study.classes if n in expected - predicted]):
        yield f"The model never {study.prediction_task.verb} {listing(never)}."


def _is_near_chance(score: float, chance: float) -> bool:
    return score < chance + _NEAR * (1 - chance)


def _remedies(study: Study) -> Iterator[str]:
    spec = study.spec
    if study.given_model:
        yield (
            "`fedprompt check DATA --sheet sheet.png`, to compare these images with those that "
            "the model was trained on"
        )
        yield "a new study that includes these sites"
        return
    if not spec.sums_features:
        yield "--method oneshot, which needs no text and shows what the backbone's features hold"
    if spec.takes_measured_anchors and study.anchors == "text":
        yield 'anchors = "measured"'
    if spec.trains and not study.prior_weight and not study.is_private:
        yield "training.prior_weight = 1, which helps rare classes"
    if spec.trains and not study.is_private:
        yield "more rounds"
    if study.is_private:
        yield "a larger privacy.epsilon"
    yield "a backbone that knows this kind of image"
    yield "more images of the rare classes"
    yield "`fedprompt check DATA --sheet sheet.png`, to see images and labels as the model does"
