"""What a site tells its own operator of a study's test: its exact scores, and swapped labels."""

from collections.abc import Mapping
from contextlib import suppress

from fedprompt.client.gate.admission import Admitted
from fedprompt.client.gate.disclosure import count_patients
from fedprompt.client.own_scores import write_own_scores
from fedprompt.common.queries.evaluation import EvaluateQuery, ModelKind
from fedprompt.common.statistics.swaps import find_swap
from fedprompt.common.tasks.scores import Confusion


def keep_own_scores(
    admitted: Admitted, query: EvaluateQuery, confusions: Mapping[ModelKind, Confusion]
) -> tuple[int, int] | None:
    """Returns two classes whose labels look swapped, if the policy lets them be named."""
    site, task, name = admitted.site, admitted.learner.task, query.study.name
    samples = admitted.parts[query.part]
    if query.part != "test" or "global" not in confusions or not samples:
        return None
    scores = {str(kind): task.scores(each) for kind, each in confusions.items()}
    if query.masking:
        own = scores["global"]["balanced_accuracy"] or 0
        site.observer.note(f"{name}: balanced accuracy at this site {own:.1%}.")
    share = count_patients(samples) / len(samples)
    pair = find_swap(task.class_confusion(confusions["global"]), share)
    labels = pair and [task.classes[index] for index in pair]
    if labels:
        site.observer.note(
            f"{name}: the labels {labels[0]!r} and {labels[1]!r} look swapped at this site. The "
            "model mostly takes each for the other. Check that this site uses them in the same "
            "way as the other sites."
        )
    if site.keeps_models:
        with suppress(OSError):  # It is only shown, and no study needs it.
            write_own_scores(site.state_folder / query.study_id, name, scores, labels)
    sizes = [count_patients([s for s in samples if s.label == label]) for label in labels or ()]
    may_leave = site.policy.label_counts and min(sizes, default=0) >= site.policy.min_count
    return pair if may_leave else None
