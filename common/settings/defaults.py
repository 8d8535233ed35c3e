"""What each method starts from on each backbone, before the user's own settings apply."""

from typing import Any

from fedprompt.common.language.codebook import AUTO
from fedprompt.common.settings.methods import REFERENCES, UNTRAINED, section_of

# Dotted keys, as `--set` takes them.
Values = dict[str, Any]

# A comparison keeps the edition of the defaults that it began with.
EDITION = 2

# The first edition's for CLIP. The rest of the papers' settings are the schema's.
_PAPERS: dict[str, Values] = {
    "promptfl": {"rounds": 50},
    "fedmgp": {"rounds": 10, "training.epochs": 2, "training.batch_size": 8},
    "capt": {"rounds": 100},
    "fedmap": {"rounds": 50},
    "vpt": {"rounds": 50},
    "hybrid": {
        "rounds": 20,
        "training.optimizer": "adam",
        "training.schedule": "cosine",
        "training.batch_size": 16,
    },
}

_ADAM: Values = {
    "backbone.prompt_mode": "read-only",
    "training.optimizer": "adam",
    "training.schedule": "cosine",
    "training.batch_size": 16,
}

# These tables were chosen on validation data; `docs/results.md` says how.
_ALL_ON_CLIP: Values = {
    "rounds": 20,
    "training.batch_size": 32,
    "training.max_batches": 12,
    "training.centring": 0.9,
}
_CLIP: dict[str, Values] = {
    "promptfl": {"training.learning_rate": 0.003, "promptfl.text_depth": "all"},
    "fedmgp": {
        "training.learning_rate": 0.005,
        "fedmgp.visual_depth": "all",
        "fedmgp.paired": True,
        "fedmgp.temperature": 0.05,
    },
    "capt": {"training.learning_rate": 0.004, "capt.visual_depth": "all", "capt.longest_period": 2},
    "fedmap": {"training.learning_rate": 0.002, "fedmap.visual_tokens": 16},
    "vpt": {"training.learning_rate": 0.002, "vpt.visual_tokens": 16},
    "hybrid": {
        "training.learning_rate": 0.002,
        "training.centring": 0,
        "training.max_batches": None,
    },
}
_VIT_MINILM: dict[str, Values] = {
    "promptfl": {
        "rounds": 30,
        "training.learning_rate": 0.04,
        "training.server_momentum": 0.7,
        "promptfl.text_tokens": 8,
        "promptfl.text_depth": "all",
    },
    "fedmgp": {
        "rounds": 30,
        "training.learning_rate": 0.04,
        "training.visual_rate_factor": 0.125,
        "training.server_momentum": 0.7,
        "fedmgp.text_tokens": 4,
        "fedmgp.text_depth": "all",
        "fedmgp.visual_depth": "all",
        "fedmgp.paired": True,
        "fedmgp.temperature": 0.05,
    },
    "capt": {
        "rounds": 30,
        "training.learning_rate": 0.005,
        "training.server_momentum": 0.5,
        "capt.visual_depth": "all",
        "capt.longest_period": 2,
    },
    "fedmap": {
        "rounds": 30,
        "training.learning_rate": 0.004,
        "training.server_momentum": 0.7,
        "fedmap.visual_tokens": 2,
        "fedmap.tsa_weight": 1.0,
    },
    "vpt": {
        "rounds": 30,
        "training.learning_rate": 0.004,
        "training.server_momentum": 0.7,
        "vpt.visual_tokens": 2,
    },
    "hybrid": {
        "rounds": 20,
        "training.learning_rate": 0.003,
        "hybrid.anchor_weight": 0.0,
    },
}


# Every step costs privacy, so there are fewer. Server momentum overshoots in so few rounds.
_PRIVATE: Values = {
    "rounds": 10,
    "training.epochs": 1,
    "training.batch_size": 32,
    "training.server_momentum": 0,
    "training.centring": 0,
    "training.max_batches": None,
}
# About an image's gradient norm at the first prompts. Far below it, the accuracy suffers even
# without noise.
_VIT_MINILM_CLIP_NORMS = {
    "promptfl": 10,
    "fedmgp": 75,
    "capt": 350,
    "fedmap": 100,
    "vpt": 100,
    "hybrid": 100,
}


def defaults(method: str, backbone: str, is_private: bool, edition: int = EDITION) -> Values:
    method = section_of(method)
    values = _plain(method, backbone, edition) | (_PRIVATE if is_private else {})
    if is_private and backbone == "vit-minilm":
        values["privacy.clip_norm"] = _VIT_MINILM_CLIP_NORMS[method]
    if edition == 1:
        return values
    values |= {"wording.known_codes": True, "fedmap.codebook": AUTO, "fedmgp.l2_form": "euclidean"}
    if not is_private and method not in ("hybrid", *UNTRAINED):
        values["training.prior_weight"] = 1.0
    return values


def fixed(method: str) -> Values:
    """What a reference has no use for, so that one study file serves all methods."""
    if method not in REFERENCES:
        return {}
    unused: Values = {"training.server_momentum": 0, "robust.max_norm": None}
    return unused | ({"rounds": 1} if method in UNTRAINED else {})


def _plain(method: str, backbone: str, edition: int) -> Values:
    if backbone == "vit-minilm":
        common = {"backbone.image_size": 96, "training.server_momentum_steps": 4}
        return _ADAM | common | _VIT_MINILM.get(method, {})
    if backbone == "tiny":
        return _ADAM | {"rounds": 5, "training.learning_rate": 0.01}
    if edition == 1:
        return dict(_PAPERS.get(method, {}))
    if method in UNTRAINED:
        return {"backbone.prompt_mode": "read-only"}
    return _ADAM | _ALL_ON_CLIP | _CLIP[method]
