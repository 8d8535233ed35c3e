"""`splits.json`: which images each simulated site holds. Sites read their data through it."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedprompt.client.data.dataset import Dataset, Sample, in_threads
from fedprompt.client.data.editions import FIRST, LATEST
from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage
from fedprompt.common.wire.messages import Part
from fedprompt.simulation.partitioning.partition import SiteParts

_FILE = "splits.json"

# For each part, the label of each image by its name.
_Listed = dict[Part, dict[str, str]]


def write_splits(
    run: Path, sites: Mapping[str, SiteParts], novel: SiteParts, edition: int = LATEST
) -> None:
    content = {
        "edition": edition,
        "digest": _digest([*sites.values(), novel]),
        "sites": {site: _listed(parts) for site, parts in sites.items()},
        "novel": _listed(novel),
    }
    storage.write_json(run / _FILE, content, migrations.SPLITS)


def require_same_images(run: Path, sites: Mapping[str, SiteParts], novel: SiteParts) -> None:
    if (
        _digest([*sites.values(), novel])
        != storage.read_json(run / _FILE, migrations.SPLITS)["digest"]
    ):
        raise InputError(
            "The data has changed since the run began: the same names hold other images."
        )


def edition_of(run: Path) -> int:
    """Of the rules that the run's data was read by."""
    edition = int(storage.read_json(run / _FILE, migrations.SPLITS).get("edition", FIRST))
    if edition > LATEST:
        raise InputError(f"{run / _FILE} is from a later release. Upgrade fedprompt.")
    return edition


def has_splits(run: Path) -> bool:
    return (run / _FILE).exists()


def lists(run: Path, sites: Mapping[str, SiteParts]) -> bool:
    """Whether the run's sites hold images of just these names."""
    listed = {site: _listed(parts) for site, parts in sites.items()}
    return bool(storage.read_json(run / _FILE, migrations.SPLITS)["sites"] == listed)


def site_names(run: Path) -> list[str]:
    return list(storage.read_json(run / _FILE, migrations.SPLITS)["sites"])


def trained_names(run: Path) -> set[str]:
    sites = storage.read_json(run / _FILE, migrations.SPLITS)["sites"].values()
    return {name for parts in sites for name in parts["train"]}


def read_splits(run: Path, dataset: Dataset) -> dict[str, SiteParts]:
    """Images that the data has gained since are ignored; one that it has lost is an error."""
    return _found(storage.read_json(run / _FILE, migrations.SPLITS)["sites"], dataset)


def read_novel(run: Path, dataset: Dataset) -> SiteParts:
    """The images of the classes that no site trains on."""
    listed = storage.read_json(run / _FILE, migrations.SPLITS).get("novel", {})
    return _found({"": listed}, dataset)[""]


def _listed(parts: SiteParts) -> _Listed:
    return {part: {s.name: s.label for s in samples} for part, samples in parts.items()}


def _found(listed: Mapping[str, _Listed], dataset: Dataset) -> dict[str, SiteParts]:
    samples = {(sample.name, sample.label): sample for sample in dataset.samples}
    # An error in an xlsx cell, such as #DIV/0!, was once a class. The library now gives a blank.
    if errors := {name for name in dataset.classes if name.startswith("#")}:
        pairs = (
            pair for parts in listed.values() for held in parts.values() for pair in held.items()
        )
        blank = {entry.file for entry in dataset.skipped}
        for name, label in pairs:
            if label in errors and name in blank and dataset.samples:
                samples[name, label] = Sample(dataset.samples[0].source, name, label)
    try:
        return {
            site: {part: [samples[pair] for pair in held.items()] for part, held in parts.items()}
            for site, parts in listed.items()
        }
    except KeyError as error:
        name, label = error.args[0]
        raise InputError(
            f"The data has changed since the run began: {name} of the class {label!r} is gone."
        ) from error


def _digest(held: Iterable[SiteParts]) -> str:
    samples = [s for parts in held for part in parts.values() for s in part]
    return hashlib.sha256(b"".join(in_threads(pixel_digest, samples))).hexdigest()


def pixel_digest(sample: Sample) -> bytes:
    return hashlib.sha256(sample.decode().tobytes()).digest()
