"""The schema of a study.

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
from fedprompt.common.settings.evidence import EvidenceSettings
from fedprompt.common.settings.section import (
    ENTRIES,
    Cap,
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
from fedprompt.common.settings.training import PrivacySettings, RobustSettings, TrainingSettings
from fedprompt.common.settings.wording import WordingSettings
from fedprompt.common.tasks import TASKS
from fedprompt.common.tasks.base import Task

DEFAULT_BACKBONE = "ViT-B-32:openai"
# It serves every method that reads a codebook and is given none of its own.
SHARED_CODEBOOK = "fedmap.codebook"
POLICY_PRESETS = ("default", "strict")

PromptMode = Literal["full", "read-only", "pooled"]


class BackboneSettings(Section):
    model: Text = DEFAULT_BACKBONE
    """The pretrained [backbone](docs/guides/backbones.md) to adapt."""
    image_size: Annotated[int, Field(gt=0, le=2048)] | None = None
    """The width and height, in pixels, at which the model sees an image. It must be a multiple of
    the backbone's patch size. By default it is the backbone's own size.
    """
    prompt_mode: PromptMode = "full"
    """[How visual prompts enter the backbone](docs/guides/backbones.md#prompt-modes): `pooled`,
    `read-only` or `full`.
    """
    fingerprint: TextOrEmpty | None = None
    """The fingerprint that the backbone must have. Set it to make sure of exactly the same weights.
    """
    # Off in a study of 0.2.0, whose model must keep the features that it was trained on.
    corrections: bool = False
    """[Corrects](docs/guides/backbones.md#corrections) the few models whose files leave out
    something that their model card prescribes.
    """

    @property
    def shown_name(self) -> str:
        """Without the path of a `local-dir:`."""
        return "local-dir" if self.model.startswith("local-dir:") else self.model


class ComputeSettings(Section):
    """How a machine does the work. These may change when a run is resumed."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Whether to compute on the `cpu` or with `cuda`. `auto` uses a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Whether the backbone runs in `fp32` or `bf16`. `auto` uses bf16 where the hardware supports
    it.
    """
    workers: Cap | None = None
    """The number of processes that run a simulation's sites. By default it is chosen to fit the
    machine's cores and memory.
    """
    threads: Threads | None = None
    """The number of threads in each process. By default it is chosen to fit the machine's cores and
    memory.
    """
    cache_gb: NonNegative = 10.0
    """The disk space for the [cache](docs/guides/backbones.md#the-cache), in gigabytes."""
    step_gb: Positive | None = None
    """The memory for one training step with `full` prompts, in gigabytes. A batch that needs more
    is processed in pieces, which gives the same gradient. The default is 4 in any of these cases:
    on a GPU, if `training.centring` is above 0, or for FedMAP or `hybrid`. Otherwise it is 0.5.
    """
    ray_address: Text | None = None
    """The address of a [Ray cluster](docs/background/performance.md#on-a-ray-cluster) on which to
    run a simulation.
    """


class Study(Section):
    """Each method's section is a further attribute, by the method's name."""

    model_config = ConfigDict(extra="allow")

    format: int = Field(default=1, ge=1, le=1)
    """The version of the study file's format."""
    name: TextOrEmpty = "study"
    """The study's name. A coordinator names the run folder after it."""
    method: str = Field(
        default=registry.DEFAULT_METHOD, max_length=40, pattern=f"^{registry.NAME}$"
    )
    """The [method](docs/background/methods.md) or [baseline](docs/guides/comparing.md#baselines) to
    run, in lowercase.
    """
    task: Literal["single-label", "multi-label"] = "single-label"
    """With `single-label`, an image belongs to exactly one class. With `multi-label`, it can have
    [several findings](docs/guides/evidence.md#several-findings-per-image).
    """
    anchors: Literal["text", "measured"] = "text"
    """Where the vector that stands for each class comes from. With `text` it comes from words, and
    with [`measured`](docs/background/methods.md#measured-anchors) from the sites' images.
    """
    given_model: Text | None = None
    """A run folder or exported model to [validate](docs/guides/evidence.md#validating-elsewhere).
    The study then trains nothing.
    """
    given_study: Text | None = None
    """The id of the study that made `given_model`, or its name if the model's file has no id. It is
    read from the model, so do not set it.
    """
    rounds: Rounds = 10
    """How many times the sites train and the coordinator combines their updates. `oneshot`,
    `zeroshot` and `probe` always have one round.
    """
    folds: Annotated[int, Field(ge=2, le=10)] | None = None
    """Runs a [cross-validation](docs/guides/evidence.md#cross-validation) with this many folds,
    from 2 to 10. It needs the method `oneshot`.
    """
    seed: Seed = 0
    """Fixes the random choices: a simulation's split, the prompts' initial values, which sites are
    invited, which groups FedMGP sends, and the batches.
    """
    classes: Annotated[tuple[TextOrEmpty, ...], ENTRIES] = ()
    """The names of the classes, in the order in which the outputs list them. By default they are
    those of the data.
    """
    secure_aggregation: bool = False
    """Has the sites [mask what they send](docs/guides/secure-aggregation.md), so that the
    coordinator sees only the total.
    """
    personal_prior: bool = False
    """Adjusts each site's [personal model](docs/background/methods.md#personal-models) to how
    common the classes are at that site. This is never done under secure aggregation or differential
    privacy. With `partition.novel_classes` it is off by default, as in the papers.
    """
    sites: Annotated[tuple[Text, ...], ENTRIES] = ()
    """The names of the real sites that take part. By default all do. A study with secure
    aggregation that has lost a site can [go on with a different
    list](docs/guides/secure-aggregation.md#when-a-hospital-does-not-come-back).
    """
    min_sites: Sites = 1
    """The fewest valid updates that a round needs."""
    site_fraction: float = Field(default=1.0, gt=0, le=1)
    """The share of the sites that is invited to train in each round."""
    validation_sites: Cap = 50
    """The most sites that score the model on their validation images after a round."""
    validation_period: Cap = 1
    """The number of rounds from one validation to the next. The last round is always validated."""
    round_timeout: float = Field(default=1800, ge=1, le=7 * 86400)
    """How many seconds to wait for a real site's reply."""
    join_timeout: float = Field(default=60, ge=0, le=7 * 86400)
    """How many seconds to wait for a site that is not connected."""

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
    def has_personal_prior(self) -> bool:
        """`personal_prior`, where the coordinator is told each site's class counts anyway.

        A cross-validation and a study of a given model make no personal models.
        """
        hides_counts = self.is_private or self.secure_aggregation
        return self.personal_prior and not (hides_counts or self.folds or self.given_model)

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
