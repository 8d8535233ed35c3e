"""What every query declares. A site's gate lets out nothing else."""

import hashlib
import json
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, NamedTuple

from flwr.app import MessageType
from pydantic import Field, ValidationInfo, field_validator

from fedprompt.common.files.storage import Arrays, Shapes
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.methods import registry
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.masking import Attempt, Roster
from fedprompt.common.wire.messages import Body, Count, Digest, Spent, digests

# These settings may change when a study is resumed, and make no difference to what a site sends.
COORDINATOR_SETTINGS = {"min_sites", "round_timeout", "join_timeout", "evidence"}


class Disclosure(Enum):
    """What a part of a reply tells the coordinator.

    `docs/background/data-protection.md` has the table.
    """

    # Names, digests, keys, and whatever else does not depend on the images.
    METADATA = auto()
    EPSILON = auto()
    COUNTS = auto()
    UPDATE = auto()
    TRAINING_METRICS = auto()
    FEATURE_SUMS = auto()
    PROJECTED_FEATURES = auto()
    CONFUSION_COUNTS = auto()
    HISTOGRAMS = auto()
    # Those in which no bin has fewer patients than the policy's `min_count`.
    COARSE_HISTOGRAMS = auto()
    OWN_SCORES = auto()
    # These two are of a survey: which classes a site has, and its images' kinds, sizes and tones.
    LABELS = auto()
    IMAGE_STATISTICS = auto()


class Layout(NamedTuple):
    """The sizes that a query's tensors depend on, and that the study's settings do not give."""

    model: Shapes
    # The length of an image's feature vector in a sum.
    width: int
    # The tensors that came with the query.
    given: Arrays


Tensors = Mapping[str, tuple[tuple[int, ...], Disclosure]]

# By its text and the installed methods, which decide how it is parsed.
_LATEST_STUDY: dict[tuple[str, ...], Study] = {}


class Query(Body):
    study_id: str = Field(pattern=r"^[0-9a-f]{32}$")
    study: Study
    codebook: Codebook | None = None
    # As the coordinator says: a lead's name, or that of its own user.
    submitted_by: Annotated[str, Field(max_length=200)] | None = None
    # In a masked study, and in a plain one where only the counts of held-out images are masked.
    roster: Roster | None = None
    masking: Attempt | None = None

    reply_type: ClassVar[type[Body]]
    message_type: ClassVar[str] = MessageType.QUERY
    # Whether a masked study gets only the total of its answers.
    is_maskable: ClassVar[bool] = True

    @field_validator("study", mode="wrap")
    @classmethod
    def _parsed_once(cls, value: Any, parse: Callable[[Any], Study], info: ValidationInfo) -> Study:
        """Every query repeats the study, and checking it takes half as long as a small step."""
        if info.mode != "json" or info.context:
            return parse(value)
        key = (repr(value), *registry.installed())
        if (study := _LATEST_STUDY.get(key)) is None:
            study = parse(value)
            _LATEST_STUDY.clear()
            _LATEST_STUDY[key] = study
        return study

    def reply_fields(self) -> Mapping[str, Disclosure]:
        """The fields of the reply that may leave. A nested one is named as `report.scores.NAME`."""
        raise NotImplementedError

    def reply_tensors(self, layout: Layout) -> Tensors:
        """The shape of each tensor that may leave, and what it discloses."""
        return {}

    def given_shapes(self, layout: Layout) -> Shapes:
        """Of the tensors that must come with the query."""
        return {}

    def model_shapes(self, layout: Layout) -> Shapes:
        """A cross-validation's models come stacked: one for each fold, and last the final one."""
        stacked = (self.study.fold_count + 1,) if self.study.fold_count else ()
        return {name: (*stacked, *shape) for name, shape in layout.model.items()}

    def echo(self) -> dict[str, Any]:
        """The fields in which a reply repeats the query, so that a stale one can be told."""
        return {}

    def summands(self, site: str, reply: Any, arrays: Arrays) -> dict[str, Real]:
        """A site's answer as tensors that add up over sites. A masked study sends these."""
        return {name: fixed_point.decode(value) for name, value in arrays.items()}

    def summand_shapes(self, layout: Layout) -> Shapes:
        return {name: shape for name, (shape, _) in self.reply_tensors(layout).items()}

    def moduli(self, layout: Layout) -> dict[str, int]:
        """Tensors of whole numbers that add up modulo a power of two, and so need fewer bits."""
        return {}

    def digest(self, arrays: Arrays) -> str:
        """Equal for a repeated query. Defaults are left out, so a new setting changes none."""
        unbound: Any = {"study": COORDINATOR_SETTINGS, "masking": True, "submitted_by": True}
        content = self.model_dump(mode="json", exclude=unbound, exclude_defaults=True)
        text = json.dumps([content, digests(arrays)], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


class RoundQuery(Query):
    """It comes with the model."""

    round: Count
    # The site's last round that the coordinator accepted, 0 for none: the snapshot to go on from.
    base_round: Count = 0

    def given_shapes(self, layout: Layout) -> Shapes:
        return self.model_shapes(layout)

    def echo(self) -> dict[str, Any]:
        return {"round": self.round}


class Contribution(Body):
    """A reply that goes into the model, and so costs privacy in a private study."""

    fingerprint: Digest
    examples: Count = 0
    # What the site has spent on this study, this reply included.
    epsilon: Spent | None = None


CONTRIBUTION_FIELDS = {
    "fingerprint": Disclosure.METADATA,
    "examples": Disclosure.COUNTS,
    "epsilon": Disclosure.EPSILON,
}


def all_disclosing(shapes: Shapes, disclosure: Disclosure) -> Tensors:
    return {name: (shape, disclosure) for name, shape in shapes.items()}
