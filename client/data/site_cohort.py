"""What a real site stores of its cohort: its one split, and the images that each study began with.

Both are named `cohort.json`: the first lies in the state folder, the second in the study's.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.folds import dealing_order
from fedprompt.client.data.patients import identifying_digests, listed_unit
from fedprompt.client.data.splitting import drop_overlap, split_samples, split_unit
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError, listing
from fedprompt.common.files import storage
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.wire.messages import PARTS, Part

COHORT_NAME = "cohort.json"
_SEED = 0

_PartsOf = defaultdict[str, set[Part]]


class Split(NamedTuple):
    samples: list[Sample]
    # The training images of held-out patients.
    left_out: list[Sample]


@dataclass
class SiteSplit:
    """The part of everyone whom the site has had. Patients are added, and nobody changes part.

    A patient is recognised by their images' pixels, or failing that by their id. They have two
    parts only where the data itself put them in both.
    """

    images: dict[str, list[Part]] = field(default_factory=dict)
    patients: dict[str, list[Part]] = field(default_factory=dict)
    # By pixels and by id: a patient's number in the dealing of folds, from the first such study on.
    numbers: dict[str, int] = field(default_factory=dict)

    @classmethod
    def read(cls, state: Path) -> Self:
        """An empty one before the site's first study."""
        if not (path := state / COHORT_NAME).exists():
            return cls()
        try:
            split = cls(**storage.read_json(path, migrations.SITE_SPLIT))
            stored = (*split.images.values(), *split.patients.values())
            if not all(parts and {*parts} <= {*PARTS} for parts in stored):
                raise TypeError
        except (DamagedError, TypeError, AttributeError) as error:
            raise DamagedError(
                f"{path} is damaged. Restore it from a backup, or delete it to split anew."
            ) from error
        return split

    def write(self, state: Path) -> None:
        storage.write_json(state / COHORT_NAME, vars(self), migrations.SITE_SPLIT)

    def add(self, samples: Sequence[Sample]) -> None:
        """Remembers the parts of samples that have been split."""
        images: _PartsOf = defaultdict(set)
        patients: _PartsOf = defaultdict(set)
        for sample, digest in zip(samples, _digests(samples), strict=True):
            patients[listed_unit(sample)].add(part := sample.part or "train")
            if digest:
                images[digest] |= {part, *self.images.get(digest, ())}
        for stored, found in ((self.images, images), (self.patients, patients)):
            stored.update({key: [p for p in PARTS if p in own] for key, own in found.items()})

    def extend(self, samples: Sequence[Sample], settings: DataSettings, at_least: int = 1) -> Split:
        """Gives known patients their parts, and draws those of new ones by the site's shares."""
        earlier = self._known_parts(samples) if self.patients else {}
        placed = [replace(s, part=earlier[s.name]) if s.name in earlier else s for s in samples]
        left_out = drop_overlap(placed)[1]
        names = {sample.name for sample in left_out}
        kept = [sample for sample in samples if sample.name not in names]
        by_site = len({sample.site for sample in samples}) > 1
        return Split(split_samples(kept, settings, _SEED, at_least, by_site, earlier), left_out)

    def number_patients(self, samples: Sequence[Sample]) -> dict[str, int]:
        """The number of each `split_unit`. Its fold is what is left over by the number of folds."""
        pixels = [
            (split_unit(s), key) for s, key in zip(samples, _digests(samples), strict=True) if key
        ]
        keys = [*pixels, *((split_unit(sample), listed_unit(sample)) for sample in samples)]
        found = {unit: self.numbers[key] for unit, key in reversed(keys) if key in self.numbers}
        new = (unit for unit in dealing_order(samples, _SEED) if unit not in found)
        found |= {unit: n for n, unit in enumerate(new, max(self.numbers.values(), default=-1) + 1)}
        self.numbers |= {key: found[unit] for unit, key in keys}
        return found

    def _known_parts(self, samples: Sequence[Sample]) -> dict[str, Part]:
        by_pixels: _PartsOf = defaultdict(set)
        by_id: _PartsOf = defaultdict(set)
        declared = defaultdict(set)
        digests = _digests(samples)
        for sample, digest in zip(samples, digests, strict=True):
            by_pixels[split_unit(sample)].update(self.images.get(digest, ()))
            by_id[split_unit(sample)].update(self.patients.get(listed_unit(sample), ()))
            declared[split_unit(sample)].add(sample.part)
        parts: dict[str, Part] = {}
        for sample, digest in zip(samples, digests, strict=True):
            unit = split_unit(sample)
            if not (known := by_pixels[unit] or by_id[unit]):
                continue
            own = self.images.get(digest) or known
            # What the data itself puts on both sides of its split is left out as it was before.
            is_overlap = sample.part == "train" and known & declared[unit] - {"train"}
            stays = sample.part in own or is_overlap
            parts[sample.name] = sample.part if sample.part and stays else max(own, key=PARTS.index)
        return parts


class Row(NamedTuple):
    label: str
    part: Part
    patient: str
    listed_unit: str
    digest: str
    case: str
    fold: int


@dataclass(frozen=True)
class StudyCohort:
    """The images that one study began with, by name."""

    rows: dict[str, Row]

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Self:
        return cls(
            {
                s.name: Row(
                    s.label,
                    s.part or "train",
                    s.group,
                    listed_unit(s),
                    s.content.hex(),
                    s.case,
                    s.fold,
                )
                for s in samples
            }
        )

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """`None` if the study of this folder has not begun."""
        if not (path := folder / COHORT_NAME).exists():
            return None
        try:
            stored = storage.read_json(path, migrations.STUDY_COHORT)["images"]
            return cls({name: Row(*row) for name, row in stored.items()})
        except (KeyError, TypeError, AttributeError) as error:
            raise DamagedError(f"{path} is damaged.") from error

    def write(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage.write_json(folder / COHORT_NAME, {"images": self.rows}, migrations.STUDY_COHORT)

    def restore(self, found: Sequence[Sample]) -> list[Sample]:
        """Gives today's samples their stored parts and patients.

        Raises `InputError`, which names the files, if any is gone or has changed.
        """
        now = {sample.name: sample for sample in found}
        there = [(name, row, now[name]) for name, row in self.rows.items() if name in now]
        faults = {
            "are gone or cannot be used": [name for name in self.rows if name not in now],
            "have other pixels": [n for n, row, s in there if s.content.hex() != row.digest],
            "have another label": [n for n, row, s in there if s.label != row.label],
        }
        if causes := [f"{len(v)} images {k} ({listing(v, 3)})" for k, v in faults.items() if v]:
            raise InputError(
                f"The data has changed since the study began: {'; '.join(causes)}. Put them back "
                "as they were, or have the study submitted under a new name."
            )
        return [
            replace(s, part=row.part, group=row.patient, case=row.case, fold=row.fold)
            for _, row, s in there
        ]

    def patients_in(self, parts: Collection[Part], samples: Sequence[Sample]) -> set[str]:
        """The `split_unit` of those of the site's `samples` whom the study had in these parts."""
        had = [row for row in self.rows.values() if row.part in parts]
        pixels, ids = {row.digest for row in had}, {row.listed_unit for row in had}
        known = {row.digest for row in self.rows.values()}
        pairs = list(zip(samples, _digests(samples), strict=True))
        # Pixels come first, since a new export may number its patients and files anew.
        recognised = {split_unit(s) for s, digest in pairs if digest in known}
        by_id = {split_unit(s) for s in samples if listed_unit(s) in ids} - recognised
        return by_id | {split_unit(s) for s, digest in pairs if digest in pixels}


def _digests(samples: Sequence[Sample]) -> list[str]:
    return identifying_digests(samples, (sample.content for sample in samples))
