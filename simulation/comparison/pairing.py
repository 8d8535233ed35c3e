"""Differences between methods, paired by patient. A simulation's sites keep each image's logits."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from fedprompt.client.data.cohort import Cohort
from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.labels import parse_findings
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.snapshots import outputs_digest, outputs_path
from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage
from fedprompt.common.tasks.base import Mask
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation.comparison.scores import Difference, HeldOut, Row, RunScores

SCORES = ("balanced_accuracy", "accuracy")


@dataclass(frozen=True)
class Outcomes:
    """A run's right and wrong answers: one an image, or one for each of its known findings."""

    patients: np.ndarray  # (answers,): whose image each answer is about
    is_right: Mask  # (answers,)
    groups: np.ndarray  # (answers,): balanced accuracy weighs these groups equally


def paired_differences(out: Path, rows: Sequence[Row], part: HeldOut) -> list[Difference]:
    """For each two methods, the better one first, over the seeds of which both kept logits."""
    kept: dict[str, dict[int, Outcomes]] = {row.name: {} for row in rows}
    for row in rows:
        for run in row.runs:
            with suppress(InputError):  # A file is damaged, or an older run's data has moved.
                if own := _read_outcomes(out / row.name / f"seed-{run.seed}", run, part):
                    kept[row.name][run.seed] = own
    means = {row.name: spread.mean for row in rows if (spread := row.spread(SCORES[0]))}
    found = []
    for first, second in combinations(sorted(means, key=lambda name: -means[name]), 2):
        pairs = [(own, kept[second][s]) for s, own in kept[first].items() if s in kept[second]]
        if pairs := [(a, b) for a, b in pairs if np.array_equal(a.patients, b.patients)]:
            found += [
                Difference(first, second, score, len(pairs), *paired_interval(pairs, score))
                for score in SCORES
            ]
    return found


def paired_interval(
    pairs: Sequence[tuple[Outcomes, Outcomes]], score: str
) -> tuple[int, float, float, float]:
    """The number of patients, the mean difference over the pairs, and its 95% limits.

    A patient's influence is summed over all pairs, since the seeds' test images overlap.
    """
    names = np.unique(np.concatenate([first.patients for first, _ in pairs]))
    influences, difference, unseen = np.zeros(len(names)), 0.0, 0.0
    for first, second in pairs:
        patients = np.searchsorted(names, first.patients)
        groups = np.unique(first.groups * (score == SCORES[0]), return_inverse=True)[1]
        gains, sizes = first.is_right.astype(float) - second.is_right, np.bincount(groups)
        means = np.bincount(groups, gains) / sizes
        members = np.bincount(np.unique(groups * len(names) + patients) // len(names))
        # The root corrects for the group's mean being that of the same patients.
        weights = np.sqrt(members / np.maximum(members - 1, 1)) / sizes / len(sizes) / len(pairs)
        influences += np.bincount(patients, (gains - means[groups]) * weights[groups], len(names))
        difference += means.mean() / len(pairs)
        # As if each method had got one more patient right, or a few who agree would seem certain.
        unseen += 2 * ((1 / members).sum() / len(sizes) ** 2) ** 2 / len(pairs)
    half = stdtrit(max(len(names) - 1, 1), 0.975) * np.sqrt(influences @ influences + unseen)
    low, high = np.clip([difference - half, difference + half], -1, 1).tolist()
    return len(names), float(difference), low, high


def _read_outcomes(path: Path, run: RunScores, part: HeldOut) -> Outcomes | None:
    """`None` unless the sites kept the logits of just the images that the run's scores are of."""
    study, task = run.study, run.study.prediction_task
    cohort, study_id = Cohort.read(path).with_patients(study), RunFolder(path).info().id
    samples: list[Sample] = []
    logits = []
    for site, parts in cohort.sites.items():
        if (file := outputs_path(path / "sites" / site / study_id, part)).exists():
            arrays, header = storage.read_tensors(file, migrations.SENT_SCORES)
            if header["of"] == outputs_digest(study.rounds, parts[part]):
                samples += _samples(run, parts[part].items(), cohort.patients or {})
                logits.append(arrays["logits"])
    if not samples or len(samples) != run.images or cohort.patients is None:
        return None
    targets = task.encode_targets(samples)
    truth, said = task.positives(targets), task.positives(task.decisions(np.concatenate(logits)))
    images, classes = np.nonzero(judged := task.judged(targets))
    patients = np.array([*map(split_unit, samples)])
    return Outcomes(patients[images], (truth == said)[judged], 2 * classes + truth[judged])


def _samples(
    run: RunScores, labels: Iterable[tuple[str, str]], patients: dict[str, str]
) -> Iterator[Sample]:
    """They are never opened, so the data need not be there."""
    source = Files(Path())
    for name, label in labels:
        sample = Sample(source, name, label, group=patients.get(name, ""))
        yield (
            parse_findings(sample, run.study.classes) if run.study.task == "multi-label" else sample
        )
