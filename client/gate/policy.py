"""What a site agrees to. The file lies at the site, and no message can change it."""

import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from fedprompt.common.errors import InputError, suggestion
from fedprompt.common.files import storage
from fedprompt.common.files.user_files import read_mapping
from fedprompt.common.language.names import fold_name
from fedprompt.common.methods import registry
from fedprompt.common.settings.loading import backbone_name, spelled
from fedprompt.common.settings.section import Section
from fedprompt.common.settings.study import Study
from fedprompt.common.settings.training import Delta, Epsilon
from fedprompt.common.statistics.evidence.subgroups import DEFAULT_GROUPS, Subgroup, parse_subgroups
from fedprompt.common.wire.masking import FEWEST_SITES, Topic
from fedprompt.common.wire.messages import Rule

POLICY_NAME = "policy.toml"
_DIGEST = "^[0-9a-f]{64}$"
# With more, the noise is too slight to hide a patient, unless the site has set a higher limit.
_MOST_EPSILON, _MOST_TOTAL_EPSILON = 10, 20


class DeclinedError(Exception):
    """Only the rule's name leaves the site. The explanation goes to its log."""

    def __init__(self, rule: Rule, explanation: str) -> None:
        super().__init__(f"Declined by the rule {rule.value}: {explanation}")
        self.rule = rule


class Policy(Section):
    """A rule's docstring is its entry in the manual, and its comment in the stored file."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    format: int = Field(default=1, ge=1, le=1, examples=[1])
    """The version of the policy file's layout. You can leave it out."""
    # They need not be installed yet.
    methods: tuple[Annotated[str, Field(pattern=f"^{registry.NAME}$")], ...] | None = Field(
        default=None, examples=[["fedmap", "oneshot"]]
    )
    """The methods of training that a study may use."""
    backbones: tuple[Annotated[str, Field(min_length=1)], ...] | None = Field(
        default=None, examples=[["ViT-B-32:openai"]]
    )
    """The backbones that a study may use. A backbone is the published image model on which a study
    builds.
    """
    max_values: PositiveInt | None = Field(default=None, examples=[100000])
    """The most numbers that the site may send in the arrays of one message, such as its trained
    prompts. It limits how much can leave at once.
    """
    min_train_images: PositiveInt = Field(default=10, examples=[50])
    """The site declines a study that would train on fewer images than this."""
    label_counts: bool = Field(default=True, examples=[False])
    """Whether the site tells how many images it has of each class (each diagnosis, say), and how
    many of them the model gets right. If false, it also declines the studies that need such counts.
    Those are studies with the method CAPT, with sums of features, or with the method `hybrid` under
    differential privacy.
    """
    min_count: PositiveInt = Field(default=3, examples=[5])
    """A [count](docs/guides/policy-and-audit.md#counts) of fewer patients than this does not leave
    in a form that the coordinator can read. A count of zero may leave.
    """
    feature_sums: Literal["none", "masked", "clear"] = Field(default="none", examples=["masked"])
    """Whether [sums of features](docs/guides/policy-and-audit.md#sums-of-features) may leave.
    `"none"` forbids them. `"masked"` allows them in a study with secure aggregation. `"clear"`
    allows them in any study.
    """
    min_summed_class: PositiveInt = Field(default=3, examples=[5])
    """A class with fewer patients than this is
    [left out](docs/guides/policy-and-audit.md#small-classes) of training and of sums.
    """
    min_summed_images: PositiveInt = Field(default=20, examples=[100])
    """The site declines to send sums of features that hold fewer images than this in all."""
    totals_to_sites: bool = Field(default=False, examples=[True])
    """Whether the other sites may get the totals of the sums of features. Only a study that
    measures what each site gains by joining needs that (`oneshot.leave_one_out`).
    """
    score_histograms: bool = Field(default=True, examples=[False])
    """Whether the site tells how many cases got a low, a middling or a high probability from the
    model. The study needs that for its [clinical scores](docs/guides/evidence.md), and to correct
    the model's probabilities. If false, both are computed without this site's patients.
    """
    subgroups: tuple[str, ...] | None = Field(default=tuple(DEFAULT_GROUPS), examples=[["sex"]])
    """The [groups of patients](docs/guides/policy-and-audit.md#subgroups) for which the site
    reports separate scores. `"any"` lets the study choose them.
    """
    min_subgroup: PositiveInt = Field(default=10, examples=[20])
    """The site withholds the scores of a subgroup with fewer patients than this."""
    approval: bool = Field(default=False, examples=[True])
    """If true, each study waits until
    [a person has approved it](docs/guides/policy-and-audit.md#approval).
    """
    masking: bool = Field(default=False, examples=[True])
    """If true, the site declines every study that lacks secure aggregation."""
    min_roster: int = Field(default=FEWEST_SITES, ge=FEWEST_SITES, examples=[5])
    """The site adds to a masked total only if at least this many sites do, itself included. It
    cannot be below 3.
    """
    roster: (
        Annotated[str, BeforeValidator(lambda text: spelled(str(text))), Field(pattern=_DIGEST)]
        | None
    ) = Field(default=None, examples=["DIGEST"])
    """Demands secure aggregation among exactly one list of sites. Its value is the list's
    [digest](docs/guides/secure-aggregation.md#checking-who-takes-part), a fingerprint of 64
    characters.
    """
    own_scores: bool = Field(default=False, examples=[True])
    """Whether the site tells its own scores in a study with secure aggregation."""
    max_epsilon: Epsilon | None = Field(default=None, examples=[4])
    """Demands differential privacy, with at most this ε (epsilon) for one study."""
    total_epsilon: Epsilon | None = Field(default=None, examples=[12])
    """Demands differential privacy, with at most this ε for all studies together. If it is `"any"`,
    the value of `max_epsilon` is used here too.
    """
    max_delta: Delta = Field(default=1e-5, examples=[1e-6])
    """The largest δ (delta) that a study may have, if the policy demands differential privacy. δ is
    the small allowance for cases in which the limit ε does not hold. `1e-5` is 1 in 100,000. The
    site also uses this δ when it works out the total ε of all its studies.
    """

    @model_validator(mode="before")
    @classmethod
    def _any_is_no_limit(cls, rules: dict[str, Any]) -> dict[str, Any]:
        """TOML has no null."""
        unlimited = [key for key, field in cls.model_fields.items() if field.default is None]
        unlimited.append("subgroups")
        return {
            key: None if key in unlimited and spelled(str(value)) == "any" else value
            for key, value in rules.items()
        }

    @field_validator("methods", mode="before")
    @classmethod
    def _in_any_case(cls, names: Any) -> Any:
        return list(map(registry.normalize_name, names)) if isinstance(names, list) else names

    @field_validator("subgroups")
    @classmethod
    def _each_column_once(cls, texts: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Two sets of limits for one column would show the patients who lie between them."""
        try:
            columns = [fold_name(parse_subgroups([text])[0].column) for text in texts or ()]
            parse_subgroups(texts or ())
        except InputError as error:
            raise ValueError(str(error).rstrip(".")) from error
        if len({*columns}) < len(columns):
            raise ValueError("a column is given twice")
        return texts

    @model_validator(mode="after")
    def _limits_agree(self) -> Self:
        if self.max_epsilon and self.total_epsilon and self.total_epsilon < self.max_epsilon:
            raise ValueError("total_epsilon, for all studies together, is below max_epsilon")
        return self

    @property
    def epsilon_limit(self) -> float | None:
        return self.total_epsilon or self.max_epsilon

    @property
    def fewest_in_a_sum(self) -> int:
        """A sum's count leaves with it."""
        return max(self.min_summed_class, self.min_count)

    @property
    def reported_subgroups(self) -> tuple[Subgroup, ...] | None:
        """`None` if a study may choose them."""
        return None if self.subgroups is None else parse_subgroups(self.subgroups)

    def trusts_noise(self, study: Study, spent: float = 0) -> bool:
        """Whether the study's noise takes the place of the rules for small classes and sums.

        `spent` is the epsilon of the site's other studies: repeats would average the noise away.
        """
        epsilon = study.privacy.epsilon
        if epsilon is None or study.privacy.delta > self.max_delta:
            return False
        is_small = epsilon <= _MOST_EPSILON and spent + epsilon <= _MOST_TOTAL_EPSILON
        return is_small or self.epsilon_limit is not None

    def smallest_batch(self, study: Study, images: int) -> int:
        """A last batch of fewer images joins the one before, or its gradient could be read off.

        Adam at its usual momentum blends a third or later step into those before it.
        """
        training = study.training
        is_blended = (training.optimizer, training.momentum) == ("adam", 0.9)
        return 1 if is_blended and training.batches_for(images) > 2 else self.min_summed_class

    def check_study(self, study: Study) -> None:
        """The rules that need neither the data nor the backbone."""
        if self.methods is not None and study.method not in self.methods:
            raise DeclinedError(Rule.METHODS, f"the study uses {study.method}")
        if study.method not in registry.installed():
            raise DeclinedError(Rule.NOT_INSTALLED, f"the study uses {study.method}")
        if self.backbones is not None and study.backbone.model not in self.backbones:
            raise DeclinedError(Rule.BACKBONES, f"the study uses {study.backbone.model}")
        if (self.masking or self.roster) and not study.secure_aggregation:
            raise DeclinedError(Rule.MASKING, "the study lacks secure_aggregation = true")
        has_weights = study.spec.has_class_weights and not study.given_model
        if study.sums_features or (has_weights and not self.trusts_noise(study)):
            self.check_feature_sums(study)
        if study.leaves_one_out and not self.totals_to_sites:
            raise DeclinedError(Rule.TOTALS_TO_SITES, "the study has oneshot.leave_one_out")
        if (study.needs_label_counts or study.sums_features) and not self.label_counts:
            raise DeclinedError(Rule.LABEL_COUNTS, f"{study.method} needs them")
        if self.epsilon_limit is None:
            return
        privacy = study.privacy
        rule = Rule.MAX_EPSILON if self.max_epsilon else Rule.TOTAL_EPSILON
        if study.given_model:
            raise DeclinedError(rule, "the study would score all images, and scores get no noise")
        if privacy.epsilon is None:
            raise DeclinedError(rule, "the study has no differential privacy")
        if privacy.epsilon > (self.max_epsilon or self.epsilon_limit):
            raise DeclinedError(rule, f"the study's epsilon is {privacy.epsilon:g}")
        if privacy.delta > self.max_delta:
            raise DeclinedError(Rule.MAX_DELTA, f"the study's delta is {privacy.delta:g}")

    def check_survey(self) -> None:
        """Its answer is the site's own, and gets no noise."""
        if self.masking or self.roster:
            raise DeclinedError(Rule.MASKING, "a survey is not masked")
        if self.epsilon_limit is not None:
            rule = Rule.MAX_EPSILON if self.max_epsilon else Rule.TOTAL_EPSILON
            raise DeclinedError(rule, "a survey has no differential privacy")

    def check_histograms(self) -> None:
        """Clinical scores and the calibration follow from them, and so do the confusion counts."""
        if not self.label_counts:
            raise DeclinedError(Rule.LABEL_COUNTS, "histograms of scores would reveal them")
        if not self.score_histograms:
            raise DeclinedError(Rule.SCORE_HISTOGRAMS, "the study asks for them")

    @property
    def allows_exact_counts(self) -> bool:
        """Of held-out images, without masks. Nearly every confusion matrix has a small cell."""
        return self.label_counts and self.min_count == 1

    @property
    def withheld_topics(self) -> tuple[Topic, ...]:
        """What the site keeps out of masked sums too."""
        if not self.label_counts:
            return ("counts", "histograms")
        return () if self.score_histograms else ("histograms",)

    def offers_features(self, study: Study) -> bool:
        return self.feature_sums in ("clear", "masked" if study.secure_aggregation else "clear")

    def check_feature_sums(self, study: Study) -> None:
        if not self.offers_features(study):
            needed = "masked" if study.secure_aggregation else "clear"
            raise DeclinedError(
                Rule.FEATURE_SUMS,
                f'the study would send sums of features, which needs feature_sums = "{needed}"',
            )

    def check_values(self, values: int) -> None:
        if self.max_values is not None and values > self.max_values:
            raise DeclinedError(Rule.MAX_VALUES, f"an update would hold {values} numbers")

    def check_sizes(self, values: int, train_images: int, patients: int) -> None:
        self.check_values(values)
        explanation = f"the study leaves {train_images} training images"
        if train_images < self.min_train_images:
            raise DeclinedError(Rule.MIN_TRAIN_IMAGES, explanation)
        if patients < self.min_count:  # Every update states its number of images.
            raise DeclinedError(Rule.MIN_COUNT, f"{explanation}, of {patients} patients")

    def notes(self) -> Iterator[str]:
        """A misspelt method would only show when a study is declined."""
        for name in self.methods or ():
            if name not in (known := registry.installed()):
                yield f"The policy allows {name}, which is not installed.{suggestion(name, known)}"

    def differences(self) -> str:
        changed = self.model_dump(mode="json", exclude_defaults=True).items()
        return ", ".join(f"{key} = {json.dumps(value)}" for key, value in changed) or "the default"

    def write(self, folder: Path) -> None:
        document = tomlkit.document()
        document.add(tomlkit.comment("This site's policy. It is read when the site starts."))
        for key, value in self.model_dump(mode="json").items():
            document.add(tomlkit.nl())
            for line in _plain_lines(Policy.model_fields[key].description or ""):
                document.add(tomlkit.comment(line))
            document[key] = "any" if value is None else value
        storage.write_atomically(folder / POLICY_NAME, tomlkit.dumps(document).encode())


PRESETS = {"default": Policy(), "strict": Policy(min_count=5, max_epsilon=8)}


def read_policy(source: str | Path) -> Policy:
    """A preset by its name, or a file."""
    if isinstance(source, str) and spelled(source) in PRESETS:
        return PRESETS[spelled(source)]
    path = Path(source)
    if not path.exists():
        raise InputError(f"The policy {path} is not a file, nor one of: {', '.join(PRESETS)}.")
    rules: dict[str, Any] = {}
    for typed, value in read_mapping(path, "policy").items():
        if (key := spelled(typed)) not in (known := Policy.model_fields):
            hint = suggestion(key, known) or f" The rules are: {', '.join(known)}."
            raise InputError(f"Unknown rule {typed!r} in {path}.{hint}")
        if key in rules:
            raise InputError(f"The rule {key} is given twice in {path}.")
        rules[key] = value
    if not rules:  # More likely a failed copy than a wish for the default.
        raise InputError(f"The policy {path} holds no rules. For the usual ones: --policy default")
    try:
        policy = Policy.model_validate(rules)
    except ValidationError as error:
        raise InputError(f"Bad policy {path}: {_explain(error, rules)}.") from error
    if policy.backbones is None:
        return policy
    backbones = tuple(backbone_name(name, path.parent) for name in policy.backbones)
    return policy.model_copy(update={"backbones": backbones})


def _plain_lines(markdown: str) -> list[str]:
    """Without links and backticks, and in ASCII, which any editor at a hospital keeps whole."""
    text = re.sub(r"]\(\S+\)|[\[`]|[εδ] \((\w+)\)", r"\1", markdown)
    return textwrap.wrap(text.replace("ε", "epsilon").replace("δ", "delta"), 98)


def _explain(error: ValidationError, rules: dict[str, Any]) -> str:
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:
        return reason
    key = str(problem["loc"][0])
    if key == "format":
        return f"it has format {rules[key]!r}, and this release reads format 1"
    if problem["type"] == "tuple_type":
        reason = 'it should be a list in square brackets, or "any"'
    if problem["type"] == "string_pattern_mismatch":
        reason = f"the methods installed here are {', '.join(registry.installed())}"
        reason = "it should be a roster's digest, of 64 characters" if key == "roster" else reason
    return f"{key} = {rules[key]!r}: {reason}"
