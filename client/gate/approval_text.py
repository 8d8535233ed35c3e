"""A study in plain words, for the person at a hospital who decides on it.

The text lists all that the policy would let the study have, and not only what the study says it
will ask for. The settings under `evidence` choose among that, and so need no new approval.
`common/glossary.py` explains the terms.
"""

import math
from collections.abc import Iterator, Sequence

from fedprompt.client.gate.approval import ASKER, WARNING
from fedprompt.client.gate.disclosure import has_class_weights
from fedprompt.client.gate.policy import Policy
from fedprompt.client.learners.base import Learner
from fedprompt.common.errors import counted, listing
from fedprompt.common.files.storage import Shapes
from fedprompt.common.queries.base import Query
from fedprompt.common.queries.sums import needed_sums, sum_shapes, upload_bytes
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.evidence.questions import PROJECTIONS
from fedprompt.common.wire.masking import roster_digest

_LEFT_OUT = (
    "The study may say that the model was made in an earlier study at this site. The patients whom "
    "that study trained or calibrated on are then left out."
)
_FOLDS = (
    "It uses all patients, including those who are usually kept back for testing. They are divided "
    "into {} groups. Each group is scored by a model made from the other groups. This is called "
    "cross-validation."
)
# An approval holds for the very words of its warnings, so they are explained and not reworded.
_WHY_WARNED = (
    "The coordinator can subtract one total from another. If the two cover nearly the same sites "
    "or images, what remains belongs to one site or to a few images. Masking does not prevent that."
)
_READERS = "The consortium's leads can get all that the coordinator stores."


def describe_study(
    query: Query, learner: Learner | None, policy: Policy, is_noised: bool, warnings: Sequence[str]
) -> dict[str, list[str]]:
    """`learner` is `None` where the study does not load here."""
    sections = {
        WARNING: list(warnings),
        "Why this is a risk": [_WHY_WARNED] if warnings else [],
        "What it is": list(_purpose(query.study)),
        ASKER: _asker(query),
        "Who takes part": list(_parties(query)),
        "What would leave": list(_leaving(query.study, learner, policy, is_noised)),
        "Who can see it": list(_protection(query.study, learner, policy, is_noised)),
    }
    return {title: lines for title, lines in sections.items() if lines}


def describe_survey(query: Query, policy: Policy) -> dict[str, list[str]]:
    classes, fewest = listing(query.study.classes, 30), policy.min_count
    labels = "How many different labels the site has, without their names."
    if classes:
        labels = (
            f"Which of these classes the site has: {classes}. Also how many of its labels and "
            "images match none of them."
        )
    small = f"A label of fewer than {fewest} patients is counted as if it had {fewest}."
    sections = {
        "What it is": [
            "A survey. It asks what kind of data this site has, and trains nothing.",
            "Once approved, the same survey can be repeated until you withdraw the approval.",
        ],
        ASKER: _asker(query),
        "What would leave": [
            "Never an image, a file name, a row of a table or any text of this site.",
            "The numbers of patients, cases and images, and of files that cannot be used.",
            *([small] if fewest > 1 else []),
            *([labels] if policy.label_counts else []),
            "Rounded percentages of the kinds of image, such as CT, and of their sizes and "
            "brightness.",
            "Which backbones of the survey's list are installed, whether there is a graphics card, "
            "and how fast the machine is.",
            "Whether this site's policy would decline the planned study, and under which rule.",
        ],
        "Who can see it": ["The coordinator and the consortium's leads. No noise is added."],
    }
    return {title: lines for title, lines in sections.items() if lines}


def _purpose(study: Study) -> Iterator[str]:
    if study.given_model:
        yield "The study tests a finished model on all of this site's images. It trains nothing."
    else:
        yield "The study trains a model on this site's images."
    yield f"The model's classes are: {listing(study.classes, 30)}."
    if merged := [f"{label} as {name}" for label, name in study.data.aliases]:
        yield f"It reads these labels as other classes: {listing(merged, 100)}."
    if study.fold_count:
        yield _FOLDS.format(study.fold_count)
    yield f"The method is {study.spec.title}, on the backbone {study.backbone.model}."
    yield _LEFT_OUT if study.given_model else study.spec.description


def _asker(query: Query) -> list[str]:
    return [f"The coordinator says that {query.submitted_by} submitted it."] * bool(
        query.submitted_by
    )


def _parties(query: Query) -> Iterator[str]:
    if query.roster and query.study.secure_aggregation:
        yield f"{', '.join(sorted(query.roster))}, and no other site."
        yield (
            "Ask the other hospitals whether they see the same digest of this list and its keys: "
            f"{roster_digest(query.roster)}"
        )
    elif invited := getattr(query, "invited", ()):
        yield f"The coordinator says that it has invited {', '.join(invited)}."
    else:
        yield "The coordinator has not said which other sites take part."


def _size(shapes: Shapes | None, bytes_each: int = 0, bytes_in_all: int = 0) -> str:
    if shapes is None:
        return "of unknown size, since the study cannot run here at present"
    numbers = sum(map(math.prod, shapes.values()))
    return f"{numbers:,} numbers, {(bytes_in_all or numbers * bytes_each) / 1e6:,.2f} MB"


def _adds_noise(study: Study) -> bool:
    """A given model keeps the settings of its own study, but is scored without noise."""
    return study.is_private and not study.given_model


def _tells_own_scores(study: Study, policy: Policy) -> bool:
    return policy.own_scores or not study.secure_aggregation


def _leaving(
    study: Study, learner: Learner | None, policy: Policy, is_noised: bool
) -> Iterator[str]:
    yield "Never an image, a file name or a row of a table."
    yield "The site's name, and when it is online. If it cannot answer, a standard error code."
    trains = study.spec.trains and not study.given_model
    if not study.given_model:
        by_class = policy.label_counts and (study.needs_label_counts or not study.is_private)
        what = "patients" if study.is_private else "images"
        yield f"The number of training {what}{', in all and for each class' * by_class}."
    if study.sums_features:
        yield from _sums(study, learner, is_noised)
    if trains:
        yield from _updates(study, learner, policy, is_noised)
    yield from _scores(study, policy, "After each round and at the end" if trains else "At the end")
    if "histograms" not in policy.withheld_topics and not _adds_noise(study):
        yield from _evidence(study, policy)


def _sums(study: Study, learner: Learner | None, is_noised: bool) -> Iterator[str]:
    size = _size(None)
    if learner:
        sums = needed_sums(study)[0], study, learner.summed_width
        size = _size(sum_shapes(*sums), bytes_in_all=upload_bytes(*sums))
    when = "Once for each group of patients" if study.fold_count else "Once"
    yield f"{when}: sums of the images' features, for each class and over all images ({size})."
    if study.spec.sums_features:
        yield "These include sums of products: each feature times each other feature."
    if study.spec.sums_features and not is_noised:
        yield "From those, someone who has a copy of an image may be able to tell that it was used."
    if "losses" in needed_sums(study):
        yield "Once: the total loss of each of a few trial models on the validation images."
    if study.leaves_one_out:
        yield (
            "Every site gets the totals of those sums. It can subtract its own, and so learns the "
            "sums of the other sites together."
        )
        yield (
            "Once: this site's scores with a model made from the other sites' images, and with a "
            "model made from its own."
        )


def _updates(
    study: Study, learner: Learner | None, policy: Policy, is_noised: bool
) -> Iterator[str]:
    size = _size(learner.shapes if learner else None, 8 if study.secure_aggregation else 4)
    yield f"In each of {counted(study.rounds, 'round')}: trained prompts ({size})."
    if study.spec.also_sends:
        yield study.spec.also_sends
    if not study.is_private:
        yield "In each round: a few numbers on how the training is going, such as the average loss."
    if is_noised:
        return
    if learner and has_class_weights(learner) and not study.spec.also_sends:
        yield "The prompts hold weights for each class, which are sums of its images' features."
    yield "Prompts are computed from the images, and can reveal facts about them."
    if policy.min_summed_class > 1:
        yield (
            f"To limit that, a class with fewer than {policy.min_summed_class} training patients "
            "here is left out of the training."
        )


def _scores(study: Study, policy: Policy, when: str) -> Iterator[str]:
    counts = f"{when}: counts of how often each class got each answer from the model."
    if policy.allows_exact_counts:
        yield f"{counts} This site's policy lets out even a count of one patient."
    elif policy.label_counts:
        yield (
            f"{counts} These leave only masked, so the coordinator sees just the total of three "
            "sites or more."
        )
    if not _tells_own_scores(study, policy):
        return
    yield f"{when}: this site's own scores, rounded, and roughly how many cases they are of."
    if policy.label_counts and not _adds_noise(study):
        yield (
            "At the end: the names of two classes, if the model mostly takes each for the other "
            "here. That is a sign that their labels are swapped."
        )


def _evidence(study: Study, policy: Policy) -> Iterator[str]:
    yield (
        "At the end: histograms of the probabilities that the model gives, for each class. With "
        "them go counts of cases and patients, and sums from which confidence intervals are "
        "computed."
    )
    if policy.allows_exact_counts:
        yield "With few patients, a histogram comes close to listing each patient's probability."
    else:
        yield "The test images' histograms, counts and sums leave only masked."
    if _tells_own_scores(study, policy):
        yield (
            "At the end: this site's own scores for each class, with their confidence intervals "
            f"and numbers of patients. They are {'not ' * policy.allows_exact_counts}rounded."
        )
    fewest, groups = max(policy.min_subgroup, policy.min_count), policy.reported_subgroups
    if groups is None:
        yield (
            "These results can also leave for groups of patients, which the coordinator may form "
            f"by any column of this site's table. A group must have {fewest} patients or more."
        )
    elif groups:
        columns = " and ".join(dict.fromkeys(group.column for group in groups))
        yield (
            f"These results can also leave for groups of patients by {columns}, and by no other "
            f"column. A group must have {fewest} patients or more. The groups are: "
            f"{'; '.join(group.name for group in groups)}."
        )
    if not study.given_model:
        yield from _calibration(study, policy)


def _calibration(study: Study, policy: Policy) -> Iterator[str]:
    yield (
        "At the end, to calibrate the model: counts and histograms of the validation images, and "
        "the model's total loss on them under each of many trial calibrations."
    )
    if not policy.allows_exact_counts and not study.secure_aggregation:
        yield (
            "What serves the calibration can leave without a mask. No count and no bin then holds "
            f"fewer than {policy.min_count} patients, unless it holds none."
        )
    if policy.offers_features(study):
        yield (
            "At the end: a summary of what the validation images typically look like. Each image's "
            f"features are shortened to {PROJECTIONS} numbers, and only the sums of these and of "
            "their products leave. With the summary, the model can warn of an image that is unlike "
            "the study's."
        )


def _protection(
    study: Study, learner: Learner | None, policy: Policy, is_noised: bool
) -> Iterator[str]:
    if not study.secure_aggregation:
        yield (
            "The study is not masked. The coordinator sees this site's own numbers, except those "
            "that are called masked above."
        )
    else:
        yield (
            "The study is masked. Of the numbers from the images, the coordinator sees only the "
            "total of all sites, as long as it does not cheat."
        )
        yield "If only this site has a certain class, the total for that class is this site's own."
        if policy.own_scores:
            yield "This site's own scores are not masked, since its policy has own_scores = true."
    yield _READERS
    yield "Every site of the study gets the model."
    if not _adds_noise(study):
        yield "No noise is added, so there is no mathematical guarantee of privacy."
        return
    yield (
        "Every number from the images gets noise before it leaves, including the counts and the "
        f"scores. The study's epsilon is {study.privacy.epsilon:g}. That limit is for each "
        "patient, with all of their images."
    )
    if learner is None:
        yield "The study cannot run here at present, so the site has not judged if that is enough."
    elif not is_noised:
        yield (
            "That is too little noise to rely on, by itself or together with this site's earlier "
            "studies."
        )
