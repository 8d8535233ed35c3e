"""The schema of a study. `docs/reference/settings.md` explains every key.

A stored study that lacks a key gets the value here, so these never change. What a new study starts
from is in `defaults.py`, and which settings go together in `rules.py`.
"""

import math
import unicodedata
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from fedprompt.common.errors import InputError
from fedprompt.common.language.names import (
    FOLDER_NAME_RULE,
    fold_name,
    is_folder_name,
    match_class,
    suggest_class,
)
from fedprompt.common.methods import registry
from fedprompt.common.methods.spec import ANCHORS, BASE_TO_NOVEL, COUNT, GIVEN, TEST, Method
from fedprompt.common.settings.data import DataSettings, PartitionSettings
from fedprompt.common.settings.section import (
    ENTRIES,
    Cap,
    Epochs,
    NonNegative,
    Positive,
    Rounds,
    Section,
    Seed,
    Sites,
    Text,
    TextOrEmpty,
    Threads,
)
from fedprompt.common.settings.wording import WordingSettings
from fedprompt.common.statistics.evidence.subgroups import MOST_SUBGROUPS, Subgroup, parse_subgroups
from fedprompt.common.tasks import TASKS
from fedprompt.common.tasks.base import Task

DEFAULT_BACKBONE = "ViT-B-32:openai"
# It serves every method that reads a codebook and is given none of its own.
SHARED_CODEBOOK = "fedmap.codebook"
# A batch grows at most by this factor, since it has to fit in memory.
_MOST_BATCH_GROWTH = 4
POLICY_PRESETS = ("default", "strict")

PromptMode = Literal["full", "read-only", "pooled"]
Epsilon = Annotated[float, Field(ge=0.1, le=1000)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]


class BackboneSettings(Section):
    model: Text = DEFAULT_BACKBONE
    image_size: Annotated[int, Field(gt=0, le=2048)] | None = None
    prompt_mode: PromptMode = "full"
    fingerprint: TextOrEmpty | None = None
    # Off in a study of 0.2.0, whose model must keep the features that it was trained on.
    corrections: bool = False

    @property
    def shown_name(self) -> str:
        """Without the path of a `local-dir:`."""
        return "local-dir" if self.model.startswith("local-dir:") else self.model


class TrainingSettings(Section):
    epochs: Epochs = 1
    batch_size: Cap = 32
    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: Positive = 0.001
    visual_rate_factor: Positive = 1.0
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: NonNegative = 0.0
    schedule: Literal["constant", "cosine"] = "constant"
    server_momentum: float = Field(default=0.0, ge=0, lt=1)
    server_momentum_steps: Cap | None = None
    views: Annotated[int, Field(ge=1, le=1000)] = 1
    augmentation: Literal["crop", "crop-and-flip"] = "crop"
    prior_weight: float = Field(default=0.0, ge=0, le=10)
    max_batches: Rounds | None = None
    centring: float = Field(default=0.0, ge=0, lt=1)

    def batch_size_for(self, images: int) -> int:
        """Batches grow at a large site, because many small steps a round make training noisy."""
        grown = math.ceil(images / self.max_batches) if self.max_batches else 0
        return max(self.batch_size, min(grown, _MOST_BATCH_GROWTH * self.batch_size))

    def batches_for(self, images: int) -> int:
        """How many one epoch has."""
        return math.ceil(images / self.batch_size_for(images))


class ComputeSettings(Section):
    """How a machine does the work. These may change when a run is resumed."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    workers: Cap | None = None
    threads: Threads | None = None
    cache_gb: NonNegative = 10.0
    step_gb: Positive | None = None
    ray_address: Text | None = None


class PrivacySettings(Section):
    epsilon: Epsilon | None = None
    delta: Delta = 1e-5
    clip_norm: float = Field(default=1.0, ge=1e-6, le=1e6)


class RobustSettings(Section):
    average: Literal["mean", "median", "trimmed-mean"] = "mean"
    trim: float = Field(default=0.2, gt=0, lt=0.5)
    max_norm: Positive | Literal["auto"] | None = None
    max_weight: float = Field(default=1.0, gt=0, le=1)


class EvidenceSettings(Section):
    calibrate: bool = False
    subgroups: Annotated[tuple[Text, ...], Field(max_length=MOST_SUBGROUPS)] | Literal["auto"] = ()
    flag: Text | None = None
    sensitivity: float = Field(default=0.95, gt=0, le=1)

    @field_validator("subgroups", mode="before")
    @classmethod
    def _none_as_empty(cls, value: object) -> object:
        return () if value in (None, "none", "", ["none"], [""]) else value

    @property
    def groups(self) -> tuple[Subgroup, ...]:
        """The parsed subgroups. "auto" needs data, so at a coordinator it means none."""
        return () if self.subgroups == "auto" else parse_subgroups(self.subgroups)


class Study(Section):
    """Each method's section is a further attribute, by the method's name."""

    model_config = ConfigDict(extra="allow")

    format: int = Field(default=1, ge=1, le=1)
    name: TextOrEmpty = "study"
    method: str = Field(
        default=registry.DEFAULT_METHOD, max_length=40, pattern=f"^{registry.NAME}$"
    )
    task: Literal["single-label", "multi-label"] = "single-label"
    anchors: Literal["text", "measured"] = "text"
    given_model: Text | None = None
    # Read from the given model: the id of the study that made it, or for an older file its name.
    given_study: Text | None = None
    rounds: Rounds = 10
    folds: Annotated[int, Field(ge=2, le=10)] | None = None
    seed: Seed = 0
    classes: Annotated[tuple[TextOrEmpty, ...], ENTRIES] = ()
    secure_aggregation: bool = False
    personal_prior: bool = False
    sites: Annotated[tuple[Text, ...], ENTRIES] = ()
    min_sites: Sites = 1
    site_fraction: float = Field(default=1.0, gt=0, le=1)
    validation_sites: Cap = 50
    validation_period: Cap = 1
    round_timeout: float = Field(default=1800, ge=1, le=7 * 86400)
    join_timeout: float = Field(default=60, ge=0, le=7 * 86400)

    backbone: BackboneSettings = BackboneSettings()
    training: TrainingSettings = TrainingSettings()
    wording: WordingSettings = WordingSettings()
    data: DataSettings = DataSettings()
    partition: PartitionSettings = PartitionSettings()
    compute: ComputeSettings = ComputeSettings()
    privacy: PrivacySettings = PrivacySettings()
    robust: RobustSettings = RobustSettings()
    evidence: EvidenceSettings = EvidenceSettings()

    @model_validator(mode="before")
    @classmethod
    def _with_methods_sections(cls, values: Any, info: ValidationInfo) -> Any:
        """The section of a method that is not installed stays unparsed, so a site can decline."""
        if not isinstance(values, dict):
            return values
        name = registry.normalize_name(values.get("method", registry.DEFAULT_METHOD))
        known = registry.installed().get(name)
        plain = {
            k: v for k, v in values.items() if k in cls.model_fields or (k == name and not known)
        }
        given = {key: value for key, value in values.items() if key not in plain}
        kept = (*registry.ALWAYS_STORED, known.section if known else name)
        sections = _sections_schema().model_validate(given, context=info.context)
        return plain | {"method": name} | {key: each for key, each in sections if key in kept}

    @field_validator("name")
    @classmethod
    def _fit_for_a_folder(cls, name: str) -> str:
        if not is_folder_name(name):
            raise ValueError(FOLDER_NAME_RULE)
        return unicodedata.normalize("NFC", name)

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(classes) == 1:
            raise ValueError("a study needs at least two classes")
        seen: set[str] = set()
        for name in classes:
            if not fold_name(name):
                raise ValueError("a class name is empty")
            if fold_name(name) in seen:
                raise ValueError(f"the class {name!r} is given twice")
            seen.add(fold_name(name))
        return classes

    @property
    def is_private(self) -> bool:
        return self.privacy.epsilon is not None

    @property
    def split_seed(self) -> int:
        return self.seed if self.partition.split_seed is None else self.partition.split_seed

    @property
    def spec(self) -> Method:
        """Raises `InputError` if the method is not installed."""
        return registry.method(self.method)

    @property
    def section(self) -> str:
        return self.spec.section if self.method in registry.installed() else self.method

    @property
    def method_settings(self) -> Any:
        return getattr(self, self.spec.section, None)

    @property
    def phases(self) -> tuple[str, ...]:
        if self.given_model:
            return (GIVEN, TEST)
        before = (COUNT, ANCHORS) if self.anchors == "measured" else (COUNT,)
        return before + self.spec.phases + (BASE_TO_NOVEL,) * bool(self.partition.novel_classes)

    @property
    def sums_features(self) -> bool:
        return not self.given_model and (self.anchors == "measured" or self.spec.sums_features)

    @property
    def fold_count(self) -> int:
        """The folds of its cross-validation, or 0 if it holds out the test patients instead."""
        return 0 if self.given_model else self.folds or 0

    @property
    def leaves_one_out(self) -> bool:
        """Whether sites get the totals of all sums. Noise would not cover their use of them."""
        is_asked = getattr(self.method_settings, "leave_one_out", None) is True
        return is_asked and self.sums_features and not self.is_private

    @property
    def flag(self) -> tuple[int, float] | None:
        """The class of the operating point, and its sensitivity."""
        if (typed := self.evidence.flag) is None:
            return None
        worded = {self.wording.words(name): name for name in self.classes}
        name = match_class(typed, self.classes) or worded.get(match_class(typed, worded) or "")
        if name is None:
            raise InputError(
                f"evidence.flag is {typed!r}, which is none of the classes."
                + suggest_class(typed, self.classes)
            )
        return self.classes.index(name), self.evidence.sensitivity

    @property
    def prediction_task(self) -> Task:
        """The object that the setting `task` names."""
        return TASKS[self.task](self.classes)

    @property
    def needs_label_counts(self) -> bool:
        when = "never" if self.given_model else self.spec.needs_label_counts
        return when == "always" or (when == "under privacy" and self.is_private)

    @property
    def prior_weight(self) -> float:
        """The weight of the log class counts in the loss. A method may have its own key for it."""
        return float(self.value(self.spec.key("prior_weight") or "training.prior_weight"))

    @property
    def codebook_key(self) -> str | None:
        """The setting that names the codebook, if the method has one."""
        return self.spec.key("codebook")

    @property
    def codebook(self) -> str | None:
        return self.codebooks.get(self.codebook_key or "") or self.codebooks[SHARED_CODEBOOK]

    @property
    def codebooks(self) -> dict[str, str | None]:
        """Every setting that can name a codebook, with its value."""
        return {key: self.value(key) for key in codebook_keys() if hasattr(self, key.split(".")[0])}

    def value(self, key: str) -> Any:
        """The value of a setting, by its dotted key."""
        return attrgetter(key)(self)

    @property
    def all_classes(self) -> tuple[str, ...]:
        """The classes, followed by the novel ones that a simulation holds back from training."""
        novel = self.partition.novel_classes
        if novel == "half" or not self.classes:
            return self.classes
        others = {fold_name(name): name for name in novel if not match_class(name, self.classes)}
        return (*self.classes, *others.values())

    def rate_share(self, server_round: int) -> float:
        """A round's learning rate, as a share of the first round's."""
        if self.training.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (server_round - 1) / self.rounds)) / 2

    def sites_per_round(self, available: int) -> int:
        return min(available, max(self.min_sites, round(self.site_fraction * available)))

    def shareable(self) -> "Study":
        """The study without what concerns only the machine that runs it, such as file paths."""
        sections = (key.partition(".")[0] for key in self.codebooks)
        return self.model_copy(
            update={
                "given_model": self.given_model and "given",
                "data": self.data.shareable(),
                "partition": PartitionSettings(),
                "compute": ComputeSettings(),
                **{s: self.value(s).model_copy(update={"codebook": None}) for s in sections},
            }
        )


def method_sections() -> dict[str, type[Section]]:
    """The schema of each installed method that has settings, by the section's name."""
    methods = registry.installed().values()
    return {each.section: each.settings for each in methods if each.settings.model_fields}


def codebook_keys() -> list[str]:
    return sorted({key for each in registry.installed().values() if (key := each.key("codebook"))})


@cache
def _sections_schema() -> type[Section]:
    fields: dict[str, Any] = {name: (each, each()) for name, each in method_sections().items()}
    return create_model("MethodSections", __base__=Section, **fields)
