"""What a new study starts from: the defaults of its method, or the study of a given model."""

from typing import Any

from fedprompt.common.errors import InputError
from fedprompt.common.language.codebook import AUTO
from fedprompt.common.settings.study import SHARED_CODEBOOK, Study

# Settings by their dotted keys, as `--set` takes them.
Values = dict[str, Any]

# These and the methods' own were chosen on validation data; `docs/background/results.md` says how.
_ADAM: Values = {"training.optimizer": "adam", "training.schedule": "cosine"}
_PRETRAINED: Values = _ADAM | {"rounds": 20, "training.max_batches": 12, "training.centring": 0.9}
_TINY: Values = _ADAM | {"rounds": 5, "training.batch_size": 16, "training.learning_rate": 0.01}
# Every step costs privacy, so there are fewer. Server momentum overshoots in so few rounds.
_PRIVATE: Values = {
    "rounds": 10,
    "training.epochs": 1,
    "training.batch_size": 32,
    "training.server_momentum": 0,
    "training.centring": 0,
    "training.max_batches": None,
}
# What a study that validates a given model may set. The model's fingerprint is still checked, so
# `backbone.model` can only say where the same backbone lies.
_FREE_OF_THE_MODEL = (
    *("given_model", "name", "min_sites", "round_timeout", "join_timeout", "evidence.subgroups"),
    *("secure_aggregation", "sites", "backbone.model", "data.", "partition.", "compute."),
)
# The keys that `default_values` reads of its study.
DECIDING_KEYS = ("method", "anchors", "secure_aggregation", "backbone.model", "privacy.epsilon")


def default_values(study: Study, given: Values) -> Values:
    """The defaults that go with the study's `DECIDING_KEYS`. `given` is what the user set."""
    spec = study.spec
    values: Values = {
        "backbone.prompt_mode": "read-only",
        "backbone.corrections": True,
        "data.case": "auto",
        "wording.known_codes": True,
        "wording.fit_article": True,
        SHARED_CODEBOOK: AUTO,
        "evidence.calibrate": not study.is_private,
        "evidence.subgroups": AUTO,
    }
    if study.backbone.model == "tiny":
        values |= _TINY
    elif spec.trains:
        values |= {**_PRETRAINED, **spec.defaults.pretrained}
    if spec.trains or spec.sums_features:
        # The papers score base and novel classes without one.
        values["personal_prior"] = not given.get("partition.novel_classes")
    if study.is_private:
        values |= _PRIVATE
    elif spec.trains and not spec.key("prior_weight"):
        values["training.prior_weight"] = 1.0
    values |= spec.defaults.all_backbones
    if study.anchors == "measured":
        values |= spec.defaults.with_measured_anchors
    if study.secure_aggregation:
        values |= {key: value for key, (value, _) in spec.under_masking.items()}
    if not spec.trains:
        values["rounds"] = 1
    if "training.batch_size" in given:  # A batch size that the user chose does not grow.
        values.pop("training.max_batches", None)
    return {spec.key(key) or key: value for key, value in values.items()}


def inherit_from_model(stored: Values, given: Values) -> Values:
    """The settings of a study that validates a model, whose own study had the settings `stored`."""
    stored = stored | {"evidence.calibrate": False}
    for key, value in given.items():
        is_same = value == stored.get(key) or (key == "classes" and (*value,) == stored[key])
        if not key.startswith(_FREE_OF_THE_MODEL) and not is_same:
            raise InputError(
                f"A study that validates a model trains nothing, so it keeps the model's {key} = "
                f"{stored.get(key)!r}. Leave that setting out."
            )
    kept = (
        *("backbone.model", "data.aliases", "data.window"),
        *("data.case", "data.case_images", "data.tile_microns"),
    )
    values = {k: v for k, v in stored.items() if not k.startswith(_FREE_OF_THE_MODEL) or k in kept}
    values |= {"name": "validation", "rounds": 1, "folds": None}
    values |= {"evidence.subgroups": AUTO, "compute.precision": "fp32"}
    return values | {k: v for k, v in given.items() if k.startswith(_FREE_OF_THE_MODEL)}
