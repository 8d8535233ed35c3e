"""Which settings go together, and which go with a method or a backbone."""

import json
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from fedprompt.common.errors import InputError
from fedprompt.common.methods import registry
from fedprompt.common.methods.registry import DEFAULT_METHOD
from fedprompt.common.methods.spec import Capability, Method
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.study import Study
from fedprompt.common.settings.training import RobustSettings
from fedprompt.common.wire.masking import FEWEST_SITES, MOST_SITES

# The prefix of backbones that have no text tower, which even a coordinator can tell.
TIMM = "timm:"
_NO_MASKING = "This study cannot use secure_aggregation: "


class Conflict(NamedTuple):
    """Settings that a study cannot have together."""

    is_present: Callable[[Study], object]
    # May name the study's settings, as in {study.method}.
    message: str
    # Whether a site refuses it too, because its privacy or its results depend on it.
    at_sites: bool = False


CONFLICTS = (
    Conflict(
        lambda s: s.is_private and not (s.spec.trains or s.spec.sums_features),
        "{study.method} has no training that privacy.epsilon could protect. Leave it out.",
    ),
    Conflict(
        lambda s: s.secure_aggregation and s.site_fraction < 1,
        _NO_MASKING
        + "every site must train in every round. Otherwise, subtracting one round's total "
        "from another's could reveal a site's update. Set site_fraction = 1.",
    ),
    Conflict(
        lambda s: s.task not in s.spec.tasks,
        '{study.method} cannot have task = "{study.task}": it is made for {study.spec.tasks[0]} '
        "studies. Choose another method, such as fedmap or oneshot.",
        at_sites=True,
    ),
    Conflict(
        lambda s: s.folds and not s.spec.sums_features,
        "folds needs --method oneshot, which fits the models of all folds in one pass "
        "over the images. {study.method} would have to be trained again for each fold.",
        at_sites=True,
    ),
    Conflict(
        lambda s: s.folds and s.is_private,
        "folds cannot go with privacy.epsilon. Cross-validation uses each patient for "
        "both training and testing, and would spend their privacy budget on both. Leave "
        "one of the two settings out.",
        at_sites=True,
    ),
    Conflict(
        lambda s: s.folds and s.leaves_one_out,
        "oneshot.leave_one_out needs test patients, and a study with folds holds none "
        "out. Leave one of the two settings out.",
        at_sites=True,
    ),
    Conflict(
        lambda s: s.is_private and s.evidence.calibrate,
        "evidence.calibrate would fit the model to validation images, which privacy.epsilon "
        "does not cover. Calibrate it afterwards, with `fedprompt calibrate`.",
    ),
    Conflict(
        lambda s: s.evidence.flag and not s.evidence.calibrate,
        "evidence.flag needs evidence.calibrate. For a private study, use `fedprompt "
        "calibrate --flag` afterwards.",
    ),
    Conflict(
        lambda s: s.sums_features and s.partition.novel_classes,
        'partition.novel_classes cannot go with oneshot or anchors = "measured". These '
        "learn each class from its training images, and a novel class has none.",
    ),
    Conflict(
        lambda s: (
            s.is_private
            and s.spec.trains
            and s.training.prior_weight
            and not s.spec.key("prior_weight")
        ),
        "training.prior_weight uses a site's exact class counts, which privacy.epsilon "
        "does not protect. Set it to 0, or use the method hybrid, which adds noise to the "
        "counts.",
        at_sites=True,
    ),
    Conflict(
        lambda s: s.is_private and s.training.centring,
        "training.centring makes each image's gradient depend on the others in its batch, "
        "which breaks the guarantee of privacy.epsilon. Set it to 0.",
        at_sites=True,
    ),
)


def require_compatible(study: Study, *, at_site: bool = False) -> None:
    """Raises `InputError` for the first conflict. A given model is trained, and has none."""
    if study.given_model:
        return
    for conflict in CONFLICTS:
        if (conflict.at_sites or not at_site) and conflict.is_present(study):
            raise InputError(conflict.message.format(study=study))
    if study.secure_aggregation and not at_site and (why := next(_unmaskable_values(study), None)):
        raise InputError(f"{_NO_MASKING}{why}.")


def _unmaskable_values(study: Study) -> Iterator[str]:
    for key, usual in RobustSettings():
        if getattr(study.robust, key) != usual:
            advice = "Leave it out" if usual is None else f"Set it to {usual}"
            yield f"robust.{key} needs each site's own update. {advice}"
    for key, (value, reason) in study.spec.under_masking.items():
        if getattr(study.method_settings, key) not in (value, "auto"):
            yield f"{reason}. Set {study.spec.key(key)} = {str(value).lower()}"


def unused_settings(method: Method) -> dict[str, str]:
    """The settings that a method cannot honour: the start of each key, and the reason."""
    unused = dict(method.unused_settings)
    if not method.takes_measured_anchors:
        unused["anchors"] = "it has no anchors to measure"
    if method.reference:
        keys = ("secure_aggregation", "robust.", "training.server_momentum")
        unused |= dict.fromkeys(keys, "it is a baseline that combines no updates")
    if not method.trains:
        unused |= dict.fromkeys(("rounds", "site_fraction"), "it has one round, with all sites")
        unused |= dict.fromkeys(("training.", "privacy.clip_norm"), "it trains no prompts")
        unused["robust."] = "it averages no updates"
    return unused


def drop_unused(values: Values, method: str = DEFAULT_METHOD) -> Values:
    """`values` without those that their method cannot honour. `method` serves if they name none."""
    spec = registry.method(registry.normalize_name(values.get("method", method)))
    unused = tuple(unused_settings(spec))
    return {key: value for key, value in values.items() if not key.startswith(unused)}


def require_honoured(asked: Study, actual: Study, keys: Collection[str]) -> None:
    """Refuses each of `keys` that the method cannot honour, unless it asks for what happens anyway.

    `asked` is the study with those settings, and `actual` the one without them.
    """
    for start, reason in unused_settings(actual.spec).items():
        for key in keys:
            if key.startswith(start) and asked.value(key) != actual.value(key):
                raise InputError(
                    f"{actual.method} cannot use {key} = {json.dumps(asked.value(key))}: {reason}. "
                    "Leave it out, or put it under [only.METHOD] for the methods that use it."
                )


def require_roster(study: Study, sites: int) -> None:
    """Raises `InputError` if the study is masked, and masking cannot have that many sites."""
    if study.secure_aggregation and not FEWEST_SITES <= sites <= MOST_SITES:
        raise InputError(
            f"secure_aggregation takes {FEWEST_SITES} to {MOST_SITES} sites, and there are "
            f"{sites}."
            + " With two, each could subtract its own update from the total to get the other's."
            * (sites < FEWEST_SITES)
        )


def require_readable_evidence(study: Study) -> None:
    """Parses `evidence.flag` and `evidence.subgroups`, so that a mistake shows before training."""
    _ = study.flag, study.evidence.groups


def require_capabilities(study: Study, available: Collection[Capability]) -> None:
    """Raises `MissingCapabilityError` unless the backbone has all that the study needs."""
    spec = study.spec
    needed = {*spec.requires, *([Capability.TEXT] if study.partition.novel_classes else [])}
    if study.anchors == "measured" and not spec.has_text_prompts:
        needed.discard(Capability.TEXT)
    if (tokens := spec.key("visual_tokens")) and not study.value(tokens):
        needed.discard(Capability.PROMPTS)
    for capability in Capability:
        if capability in needed and capability not in available:
            raise MissingCapabilityError(study.backbone.model, capability, available)


class MissingCapabilityError(InputError):
    """Says what a backbone is missing, and which methods work on it all the same."""

    def __init__(
        self, backbone: str, missing: Capability, available: Collection[Capability] = (*Capability,)
    ) -> None:
        available, methods = {*available} - {missing}, registry.installed()
        fitting = [name for name, method in methods.items() if available >= {*method.requires}]
        fitting += [
            f'{name} with anchors = "measured"'
            for name, method in methods.items()
            if name not in fitting
            and (method.takes_measured_anchors and not method.has_text_prompts)
            and Capability.PROMPTS in available
        ]
        if missing is Capability.TEXT:
            problem = "has no text tower that fedprompt can use, and this study needs one"
            other = "a CLIP or SigLIP with its tokenizer's files"
        else:
            problem = (
                "is not a ViT of a known family, so it cannot take this study's visual prompts"
            )
            other = "a ViT"
        super().__init__(
            f"The backbone {backbone!r} {problem}. These methods work on it: "
            f"{', '.join(fitting)}. Or choose {other}, such as ViT-B-32:openai."
        )
        self.missing = missing
