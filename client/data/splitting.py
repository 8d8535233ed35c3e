"""Splits images into train, validation and test, at a site and in a simulation alike.

A patient's or lesion's images move as one unit; an image of neither is a unit by itself. A unit's
part follows from a hash of the seed and its name, so it stays put when others are added, and every
class is split by the same shares up to chance. Only a part that would otherwise lack a class, or
have fewer units than `at_least`, takes some from the others.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedprompt.client.data.dataset import Sample
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.wire.messages import PARTS, Part

# Between an id and its site, where several sites use the id. The hash is of the id alone, so a
# site's patients fall the same way with and without the other sites' data.
AT_SITE = " @ "

_Strata = frozenset[tuple[str, str]]  # the sites and classes that a unit has images of


def hash_fraction(seed: int, name: str) -> float:
    """A number from 0 to 1 that depends only on the seed and the name."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, name]).encode()).digest()[:6]) / 2**48


def split_unit(sample: Sample) -> str:
    """What stays together in a split: the patient or lesion, or else the image itself."""
    # No file's name holds this character, so a group is never taken for an image.
    return f"\0{sample.group}" if sample.group else sample.name


def split_samples(
    samples: Sequence[Sample],
    settings: DataSettings,
    seed: int,
    at_least: int = 1,
    by_site: bool = False,
    earlier: Mapping[str, Part] | None = None,
) -> list[Sample]:
    """Honours the data's own parts, and takes those that it lacks out of the training images.

    With `by_site`, each site's classes are to be in every part, not only the whole data's.
    `earlier` gives images, by name, a part that they keep whatever the data says. With an
    `at_least` of 0 the hash alone decides.
    """
    earlier = earlier or {}
    given = {sample.part for sample in samples}
    shares: dict[Part, float] = {
        "test": settings.test_share,
        "validation": settings.validation_share,
    }
    shares = {part: share for part, share in shares.items() if part not in given}
    held_out = {s.group: s.part for s in samples if s.group and s.part not in (None, "train")}
    fixed = [earlier.get(s.name) or s.part or held_out.get(s.group) for s in samples]
    placed = {split_unit(s): earlier[s.name] for s in samples if s.name in earlier}

    units: dict[str, _Strata] = {}
    shared: dict[_Strata, _Strata] = {}  # Few are distinct, so each is stored once.
    for sample, part in zip(samples, fixed, strict=True):
        if part in (None, "train") or sample.name in earlier:
            classes = sample.findings or ("" if sample.unknown else sample.label,)
            own = {(sample.site if by_site else "", name) for name in classes}
            strata = units.get(split_unit(sample), frozenset()) | own
            units[split_unit(sample)] = shared.setdefault(strata, strata)
    parts = _assign(units, placed, shares, seed, at_least)
    return [
        replace(sample, part=parts[split_unit(sample)] if part in (None, "train") else part)
        for sample, part in zip(samples, fixed, strict=True)
    ]


def drop_overlap(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The samples without the training images of held-out patients, and those images."""
    held_out = {s.group for s in samples if s.group and s.part not in (None, "train")}
    kept: list[Sample] = []
    dropped: list[Sample] = []
    for sample in samples:
        (dropped if sample.part == "train" and sample.group in held_out else kept).append(sample)
    return kept, dropped


def why_part_is_empty(samples: Sequence[Sample]) -> str | None:
    """Why samples that have been split cannot make a study, if a part has none."""
    held = {sample.part for sample in samples}
    if not (empty := [part for part in PARTS if part not in held]):
        return None
    problem = f"No images are left for the {' and '.join(empty)} part{'s' * (len(empty) > 1)}"
    if not any(sample.group for sample in samples):
        return f"{problem}: {len(samples)} images are too few, or the data's own split leaves none."
    units = len(set(map(split_unit, samples)))
    return (
        f"{problem}: the {len(samples)} images are of {units} patients or lesions. "
        "If those ids are wrong, --set data.group_column=none ignores them."
    )


def _assign(
    units: dict[str, _Strata],
    placed: dict[str, Part],
    shares: dict[Part, float],
    seed: int,
    at_least: int,
) -> dict[str, Part]:
    hashed = (name.partition(AT_SITE)[0] if name.startswith("\0") else name for name in units)
    places = {name: hash_fraction(seed, text) for name, text in zip(units, hashed, strict=True)}
    free = sorted((name for name in units if name not in placed), key=places.__getitem__)
    parts = placed | {name: _part_at(places[name], shares) for name in free}
    if not at_least:
        return parts
    counts = Counter((stratum, part) for name, part in parts.items() for stratum in units[name])
    sizes = Counter(parts.values())

    def move(name: str, part: Part) -> None:
        for stratum in units[name]:
            counts[stratum, parts[name]] -= 1
            counts[stratum, part] += 1
        sizes[parts[name]] -= 1
        sizes[part] += 1
        parts[name] = part

    def fewest(name: str, part: Part) -> int:
        return min(counts[stratum, part] for stratum in units[name])

    for name in reversed(free):
        if not fewest(name, "train"):
            move(name, "train")
    wanted: list[Part] = [*shares, "train"]
    for part in wanted:
        for name in free:
            held = parts[name]
            is_needed = held != part and (not fewest(name, part) or sizes[part] < at_least)
            if is_needed and fewest(name, held) > 1 and sizes[held] > at_least:
                move(name, part)
    return parts


def _part_at(place: float, shares: dict[Part, float]) -> Part:
    for part, share in shares.items():
        if place < share:
            return part
        place -= share
    return "train"
