"""The settings on vit-minilm with which the figures in the docs were measured."""

from pathlib import Path

from fedprompt.common.settings.loading import given_values

_STUDY = Path(__file__).parents[1] / "examples/blood-cells.toml"
# About an image's gradient norm at the first prompts.
_CLIP_NORMS = {"promptfl": 10, "fedmgp": 75, "capt": 350}
_PRIVATE = {"rounds": 10, "training.batch_size": 32, "training.server_momentum": 0}


def tuned(settings):
    """`settings` on top of those that the example has for their method."""
    method = settings.get("method", "fedmap")
    values = given_values(_STUDY, {"method": method})
    values = {key: v for key, v in values.items() if not key.startswith(("name", "partition."))}
    if settings.get("privacy.epsilon") and method != "oneshot":
        values |= _PRIVATE | {"privacy.clip_norm": _CLIP_NORMS.get(method, 100)}
    return values | settings
