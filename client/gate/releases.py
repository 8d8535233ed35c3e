"""What a site has sent, and of which images. Two sums that overlap give away their difference."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError
from fedprompt.common.files import storage
from fedprompt.common.queries.base import Query
from fedprompt.common.queries.greeting import HelloQuery
from fedprompt.common.wire.masking import Secret, roster_digest

# `fedprompt.api` imports this module at a coordinator too, which has no readers of images.
if TYPE_CHECKING:
    from fedprompt.client.data.dataset import Sample

_FOLDER = "releases"
_DAMAGED = "The record of an earlier study's sums is damaged."

Ids = NDArray[np.int64]


class Record(BaseModel):
    """The header of a file in `STATE/releases`. Its one tensor identifies the images."""

    study: str
    study_id: str
    secret: Secret = "replies"
    # A masked study's digest, and its sites.
    roster: str | None = None
    sites: tuple[str, ...] = ()
    # Whether some site of the roster relies on this one's share staying hidden.
    covers: bool = False
    # Digests of which images were added up together, and of all else that shaped the sums.
    groups: str = ""
    shape: dict[str, str] = {}
    # Format 1 knew images by their names. A study that only the audit log knows may have had any.
    known_by: Literal["content", "names", "nothing"] = "content"

    def holds(self, secret: Secret) -> bool:
        """Sums of features are replies too. Before version 2, counts had no record of their own."""
        if secret == "counts":
            return self.secret == secret or self.known_by != "content"
        return self.secret in (secret, "features")


@dataclass(frozen=True)
class Release:
    """What a query would let out: its replies as such, or the sums of features in them."""

    state_folder: Path
    query: Query
    samples: Sequence["Sample"]
    secret: Secret = "replies"
    # (images, sums): which images each sum holds.
    members: NDArray[np.bool_] | None = None
    # Two releases that both have one of these keys must agree on its value.
    shape: Mapping[str, object] = field(default_factory=dict)

    def conflicts(self) -> list[str]:
        """What this one and an earlier one would give away together, in words."""
        earlier = [each for each in self._overlapping if not each or each.secret == self.secret]
        if any(each and self._repeats(each) for each in earlier):
            return []
        found = [text for each in earlier if each for text in self._conflicts_with(each)]
        if None in earlier and (self.query.roster or self.secret == "features"):
            found.append(_DAMAGED)
        return list(dict.fromkeys(found))

    def is_exposed(self) -> bool:
        """Whether its like has left in the clear, or in a total that lacked a present peer."""
        peers, own = {*(self.query.roster or ())}, roster_digest(self.query.roster or {})
        return any(
            each.roster != own and not peers <= {*each.sites} and each.holds(self.secret)
            for each in filter(None, self._overlapping)
        )

    def record(self) -> None:
        """Before anything leaves."""
        _write(self.state_folder, self._record, self._contents)

    @property
    def _is_blind(self) -> bool:
        """A private study overlaps every earlier one, or a refusal would tell of its patients."""
        study = self.query.study
        return study.is_private and not study.given_model and self.secret != "features"

    def _repeats(self, earlier: Record) -> bool:
        """Then it tells nothing new, whatever has been released in between."""
        own = self._record
        if self._is_blind:
            return (earlier.study_id, earlier.roster) == (own.study_id, own.roster)
        if earlier.known_by == "names":
            is_same = earlier.study_id == own.study_id and self._has_groups_of(earlier)
            return is_same and earlier.roster == own.roster
        is_same = (earlier.roster, earlier.groups) == (own.roster, own.groups)
        return is_same and own.shape.items() <= earlier.shape.items()

    def _conflicts_with(self, earlier: Record) -> Iterator[str]:
        own, study = self._record, earlier.study
        if earlier.roster not in (None, own.roster) and (own.roster or earlier.covers):
            yield (
                f"The study {study} summed these images with other sites. The difference of the "
                "two totals can show one site's own sums."
            )
        # Once a study has its sums, it may go on with changed images.
        is_past = earlier.study_id == own.study_id and isinstance(self.query, HelloQuery)
        if self.secret != "features" or is_past:
            return
        if not self._has_groups_of(earlier):
            yield (  # A stored approval holds for these very words.
                f"The study {study} got sums of features of partly the same images. The "
                "difference of the two can show single images' features."
            )
        elif any(earlier.shape.get(key, value) != value for key, value in own.shape.items()):
            yield (
                f"The study {study} got sums of features of the same images, weighted or computed "
                "in another way. The difference of the two can show a few images' features."
            )

    def _has_groups_of(self, earlier: Record) -> bool:
        if earlier.known_by != "names":
            return earlier.groups == self._record.groups
        numbers: dict[str, int] = {}
        ordered = sorted(self.samples, key=lambda sample: sample.name)
        labelled = [(s.name, numbers.setdefault(s.label, len(numbers))) for s in ordered]
        return earlier.groups == _digest(labelled)

    @cached_property
    def _overlapping(self) -> list[Record | None]:
        """The earlier releases that hold any of these images, and `None` for a damaged one."""
        found: list[Record | None] = []
        for record, images in _stored(self.state_folder):
            known_by = record.known_by if record else "nothing"
            own = self._names if known_by == "names" else self._contents
            if known_by == "nothing" or self._is_blind or np.isin(own, images).any():
                found.append(record)
        return found

    @cached_property
    def _record(self) -> Record:
        query = self.query
        offers = query.masking.offers.values() if query.masking else ()
        is_needed = any(self.secret in offer.needs_cover for offer in offers)
        members = np.ones((len(self.samples), 1), bool) if self.members is None else self.members
        by_file = members.repeat([len(case.files) or 1 for case in self.samples], axis=0)
        groups = [set_digest(self._contents[own]) for own in by_file.T if own.any()]
        return Record(
            study=query.study.name,
            study_id=query.study_id,
            secret=self.secret,
            roster=roster_digest(query.roster) if query.roster else None,
            sites=tuple(sorted(query.roster or ())),
            covers=is_needed and not self.is_exposed(),
            groups=_digest(sorted(groups)),
            shape={key: _digest(value) for key, value in self.shape.items()},
        )

    @cached_property
    def _contents(self) -> Ids:
        return image_ids(self.samples)

    @cached_property
    def _names(self) -> Ids:
        names = (file.name for case in self.samples for file in case.files or (case,))
        return _ids(hashlib.sha256(json.dumps(name).encode()).digest() for name in names)


def image_ids(samples: Iterable["Sample"]) -> Ids:
    """Of all their files. By their pixels, so that a renamed copy is the same image."""
    from fedprompt.client.data.images.summary import content_digest

    return _ids(content_digest(file) for case in samples for file in case.files or (case,))


def set_digest(images: Ids) -> str:
    return hashlib.sha256(np.sort(images).tobytes()).hexdigest()


def recorded_studies(state_folder: Path) -> dict[str, str]:
    """The name of each study that has a record, by its id."""
    return {each.study_id: each.study for each, _ in _stored(state_folder) if each}


def record_logged_studies(state_folder: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    """Adds the plain studies that the audit log shows and the record lacks."""
    known = recorded_studies(state_folder)
    for entry in entries:
        is_plain = entry["kind"] == "Hello" and "unmasked" not in entry
        if is_plain and entry["study_id"] not in known:
            known[entry["study_id"]] = entry["study"]
            record = Record(study=entry["study"], study_id=entry["study_id"], known_by="nothing")
            _write(state_folder, record, _ids([]))


def _stored(state_folder: Path) -> Iterator[tuple[Record | None, Ids]]:
    for path in sorted((state_folder / _FOLDER).glob("*.safetensors")):
        try:
            arrays, header = storage.read_tensors(path, migrations.RELEASE_RECORD)
            yield Record.model_validate(header), arrays["images"]
        except (DamagedError, KeyError, ValidationError):
            yield None, _ids([])


def _write(state_folder: Path, record: Record, images: Ids) -> None:
    header = record.model_dump(mode="json")
    path = state_folder / _FOLDER / f"{_digest(header)}.safetensors"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage.write_tensors(path, {"images": images}, header, migrations.RELEASE_RECORD)


def _ids(digests: Iterable[bytes]) -> Ids:
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<i8")


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
