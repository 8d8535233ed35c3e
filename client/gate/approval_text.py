"""A study in plain words, for the person at a hospital who decides on it."""

import math
from collections.abc import Iterator, Sequence

from fedprompt.client.gate.approval import ASKER, WARNING
from fedprompt.client.gate.disclosure import has_class_weights
from fedprompt.client.gate.policy import Policy
from fedprompt.client.learners.base import Learner
from fedprompt.common.errors import listing
from fedprompt.common.files.storage import Shapes
from fedprompt.common.queries.base import Query
from fedprompt.common.queries.sums import needed_sums, sum_shapes, upload_bytes
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.masking import roster_digest

_LEFT_OUT = (
    "If it names a study of this site as the model's own, the patients whom that one trained or "
    "calibrated on are left out."
)
_FOLDS = (
    "It uses all patients, those held out for testing too. They are divided into {} groups, and "
    "each group is scored by a model made from the others (cross-validation)."
)


def describe_study(
    query: Query, learner: Learner | None, policy: Policy, is_noised: bool, warnings: Sequence[str]
) -> dict[str, list[str]]:
    """`learner` is `None` where the study does not load here."""
    study = query.study
    doing = "Scores a finished model on all" if study.given_model else "Trains a model on"
    merged = [f"{label} as {name}" for label, name in study.data.aliases]
    sections = {
        WARNING: list(warnings),
        "What it is": [
            f"{doing} this site's images of: {listing(study.classes, 30)}.",
            *([f"It counts these labels as classes: {listing(merged, 100)}."] if merged else []),
            *([_FOLDS.format(study.fold_count)] if study.fold_count else []),
            f"The method is {study.spec.title}, on the backbone {study.backbone.model}.",
            _LEFT_OUT if study.given_model else study.spec.description,
        ],
        ASKER: _asker(query),
        "Who takes part": list(_parties(query)),
        "What would leave": list(_leaving(study, learner, policy, is_noised)),
        "Who can see it": list(_protection(study, policy, is_noised)),
    }
    return {title: lines for title, lines in sections.items() if lines}


def describe_survey(query: Query, policy: Policy) -> dict[str, list[str]]:
    classes = listing(query.study.classes, 30)
    labels = f"Which of these classes the site has, and how many other labels: {classes}."
    labels = labels if classes else "How many different labels the site has."
    sections = {
        "What it is": [
            "A survey. It asks what kind of data this site has, and trains nothing.",
            "Once approved, the same survey can be repeated until you withdraw the approval.",
        ],
        ASKER: _asker(query),
        "What would leave": [
            "Never an image, a file name, a row of a table or any text of this site.",
            "The numbers of patients, cases and images, and of files that cannot be used.",
            *([labels] if policy.label_counts else []),
            "Rounded shares of the kinds of image, such as CT, and of their sizes and brightness.",
            f"A count below {policy.min_count} is sent as {policy.min_count}.",
            "Which models are installed, whether there is a graphics card, and how fast it is.",
        ],
        "Who can see it": ["The coordinator and the consortium's leads. No noise is added."],
    }
    return {title: lines for title, lines in sections.items() if lines}


def _asker(query: Query) -> list[str]:
    return [f"The coordinator says that {query.submitted_by} submitted it."] * bool(
        query.submitted_by
    )


def _parties(query: Query) -> Iterator[str]:
    if query.roster and query.study.secure_aggregation:
        yield f"{', '.join(sorted(query.roster))}, and no other."
        yield f"Compare this digest with the other hospitals: {roster_digest(query.roster)}"
    elif invited := getattr(query, "invited", ()):
        yield f"The coordinator says that it has invited {', '.join(invited)}."
    else:
        yield "The coordinator has not said."


def _size(shapes: Shapes | None, bytes_each: int = 0, bytes_in_all: int = 0) -> str:
    if shapes is None:
        return "of unknown size, since the study does not load here"
    numbers = sum(map(math.prod, shapes.values()))
    return f"{numbers:,} numbers, {(bytes_in_all or numbers * bytes_each) / 1e6:,.2f} MB"


def _leaving(
    study: Study, learner: Learner | None, policy: Policy, is_noised: bool
) -> Iterator[str]:
    yield "Never an image, a file name or a row of a table."
    trains = study.spec.trains and not study.given_model
    if not study.given_model:
        by_class = policy.label_counts and (study.needs_label_counts or not study.is_private)
        what = "patients" if study.is_private else "images"
        yield f"The number of training {what}{', and that of each class' * by_class}."
    if study.sums_features:
        is_whole = study.spec.sums_features
        size = _size(None)
        if learner:
            sums = needed_sums(study)[0], study, learner.summed_width
            size = _size(sum_shapes(*sums), bytes_in_all=upload_bytes(*sums))
        products = " and of their products, which can show whether an image was among them"
        when = "For each group" if study.fold_count else "Once"
        yield f"{when}: sums of the images' features by class{products * is_whole} ({size})."
        if "losses" in needed_sums(study):
            yield "Once: how well each of a few candidate models does on the validation images."
    if study.leaves_one_out:
        yield (
            "Every site gets the totals of those sums, and so learns the others' together. It "
            "sends the scores of a model without its images, and of one of its images alone."
        )
    if trains:
        yield from _updates(study, learner, policy, is_noised)
    when, counts = (
        "After each round and at" if trains else "At",
        "counts of right and wrong answers",
    )
    if policy.allows_exact_counts:
        yield f"{when} the end: {counts} by class, even where a count is of one patient."
    elif policy.label_counts:
        yield (
            f"{when} the end: {counts} by class, but only under masks, so that the coordinator "
            "sees the total of three sites or more."
        )
    if not policy.allows_exact_counts and (policy.own_scores or not study.secure_aggregation):
        yield f"{when} the end: this site's own scores, rounded."
    if not study.is_private and (policy.own_scores or not study.secure_aggregation):
        yield "At the end: whether two of this site's labels look swapped, and if so which."
    if "histograms" not in policy.withheld_topics and (study.given_model or not study.is_private):
        yield from _evidence(study, policy)


def _updates(
    study: Study, learner: Learner | None, policy: Policy, is_noised: bool
) -> Iterator[str]:
    size = _size(learner.shapes if learner else None, 8 if study.secure_aggregation else 4)
    loss = "" if study.is_private else " and a few figures on the training, such as the mean loss"
    yield (
        f"In each of {study.rounds} rounds: trained prompts ({size}){loss}. {study.spec.also_sends}"
    ).strip()
    if is_noised:
        return
    if learner and has_class_weights(learner) and not study.spec.also_sends:
        yield "They hold weights for each class, which are sums of its images' features."
    yield "Prompts are computed from the images, and can reveal facts about them."
    if policy.min_summed_class > 1:
        yield f"A class with fewer than {policy.min_summed_class} patients here is not trained on."


def _evidence(study: Study, policy: Policy) -> Iterator[str]:
    yield "At the end: histograms of the model's scores by class, and sums for intervals."
    if policy.allows_exact_counts:
        yield "With few patients, a histogram comes close to listing each one's score."
    else:
        yield f"They too are masked, or else have no bin of fewer than {policy.min_count} patients."
        yield "For the calibration, validation losses and rough counts by class can leave unmasked."
    fewest, groups = policy.min_subgroup, policy.reported_subgroups
    if groups is None:
        yield f"The same for groups of {fewest} patients or more, by any column of the table."
    elif groups:
        columns = " and ".join(dict.fromkeys(group.column for group in groups))
        yield (
            f"The same by {columns}, and by no other column, for each of these groups that has "
            f"{fewest} patients or more: {'; '.join(group.name for group in groups)}."
        )
    if policy.offers_features(study) and not study.given_model:
        yield (
            "At the end: the mean and the spread of the validation images' features, cut down to "
            "32 numbers. With them the model can tell when an image is unlike the study's."
        )


def _protection(study: Study, policy: Policy, is_noised: bool) -> Iterator[str]:
    if not study.secure_aggregation:
        yield "It is not masked: but for what is called masked above, the coordinator sees it all."
    else:
        yield "It is masked: a coordinator that follows the protocol sees only all sites' total."
        yield "A total still shows what only this site has, such as a class."
        if policy.own_scores:
            yield "This site's own scores are not masked, since its policy has own_scores = true."
    if study.is_private and not study.given_model:
        yield (
            f"All of this gets noise, also the sizes and the scores, at epsilon "
            f"{study.privacy.epsilon:g} for each patient with all of their images."
        )
        if not is_noised:
            yield "That is too little noise to rely on, with what this site has sent before."
    else:
        yield "No noise is added."
    yield "Every site of the study gets the model."
