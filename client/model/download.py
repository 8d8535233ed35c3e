"""Downloads or builds a backbone and installs it. Nothing else in the package downloads weights."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import open_clip
import timm
import transformers
from huggingface_hub import errors, hf_hub_download, list_repo_files
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from transformers import AutoConfig, AutoTokenizer

from fedprompt.client.model import built_in, store
from fedprompt.client.model.backbone import open_network, quiet_libraries
from fedprompt.client.model.libraries import weights
from fedprompt.client.model.libraries.from_transformers import require_builtin
from fedprompt.common.errors import InputError, first_line, listing, suggestion
from fedprompt.common.settings.rules import TIMM

_HF, _HF_HUB = "hf:", "hf-hub:"
_PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode")
_CARRY = "carry it over from another machine with `fedprompt pull --export` and `--import`"


def install(name: str) -> Path:
    transformers.logging.disable_progress_bar()
    # The hub's own cache would keep a second copy, outside FEDPROMPT_HOME.
    with store.staging() as staged, store.staging() as downloads, quiet_libraries():
        try:
            _fetch(name, staged, downloads)
        except InputError:
            raise
        except Exception as error:  # The hub's clients raise many kinds, with no common base.
            raise InputError(
                f"Cannot download the backbone {name!r}: {_explain(error)}."
            ) from error
        return store.install(name, staged)


def _fetch(name: str, folder: Path, downloads: Path) -> None:
    if name == "tiny":
        built_in.build_tiny(folder)
    elif name == "vit-minilm":
        built_in.build_vit_minilm(folder, downloads)
    elif name.startswith((_HF, TIMM)):
        repository = name.removeprefix(_HF) if name.startswith(_HF) else _timm_repository(name)
        _from_repository(repository, folder, downloads)
        open_network(name, folder)  # One that does not load is not installed.
    elif name.startswith(_HF_HUB):
        repository = name.removeprefix(_HF_HUB)
        config = Path(hf_hub_download(repository, store.CONFIG, cache_dir=downloads)).read_bytes()
        checkpoint = download_pretrained_from_hf(repository, cache_dir=downloads)
        _write_open_clip(folder, json.loads(config), checkpoint, downloads)
    else:
        _from_tag(name, folder, downloads)


def _explain(error: BaseException) -> str:
    """The libraries wrap the hub's answer in errors of their own."""
    causes = list(_causes(error))

    def has(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if has(errors.GatedRepoError):
        return (
            "it is gated. Accept its terms on its page at Hugging Face, and set HF_TOKEN to a "
            "token of that account"
        )
    if has(errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        return (
            "the hub has no such model. Check the name, and for a private or gated one set HF_TOKEN"
        )
    if has(errors.RemoteEntryNotFoundError):
        return (
            "its repository lacks a file of that format. Use hf:REPOSITORY for a transformers or "
            "timm model, and hf-hub:REPOSITORY for one of open_clip"
        )
    if answers := [c.response.status_code for c in causes if isinstance(c, errors.HfHubHTTPError)]:
        advice = "Try again later"
        if answers[0] in (401, 403):  # Also for a token that may not read gated models.
            advice = (
                "If it is gated, accept its terms on its page at Hugging Face, and set HF_TOKEN to "
                "a valid token of that account that may read gated models. Otherwise check any "
                "proxy"
            )
        elif answers[0] < 429:
            advice = "Check the name"
        return f"the hub refused it with HTTP {answers[0]}. {advice}, or {_CARRY}"
    if has(
        errors.HTTPError,  # type: ignore[attr-defined]
        errors.LocalEntryNotFoundError,
        ConnectionError,
        TimeoutError,
    ):
        return (
            f"the hub cannot be reached ({first_line(causes[-1])}). Check the network and any "
            f"proxy, or {_CARRY}"
        )
    return first_line(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _timm_repository(name: str) -> str:
    own = name.removeprefix(TIMM)
    if own.startswith((_HF_HUB, "hf_hub:")):
        return own.partition(":")[2]
    known = timm.list_pretrained()
    tagged = [each for each in known if own in (each, each.partition(".")[0])]
    if not tagged or not (repository := timm.get_pretrained_cfg(own).hf_hub_id):
        hint = f" Did you mean '{TIMM}{_HF_HUB}{own}'?" if "/" in own else suggestion(own, known)
        raise InputError(f"timm has no model {own!r} with weights on the hub.{hint}")
    return str(repository)


def _from_repository(source: str, folder: Path, downloads: Path) -> None:
    """Its settings, its vocabulary and its weights, and never its code."""
    repository, _, revision = source.partition("@")

    def fetched(file: str) -> Path:
        return Path(
            hf_hub_download(repository, file, revision=revision or None, local_dir=downloads)
        )

    if "architecture" not in (config := json.loads(fetched(store.HUB_CONFIG).read_bytes())):
        require_builtin(config)
    files = [
        file for file in list_repo_files(repository, revision=revision or None) if "/" not in file
    ]
    for file in files:
        is_other = file in (store.CONFIG, store.MANIFEST) or file.endswith(".index.json")
        if file.endswith(store.TEXT_SUFFIXES) and not is_other:
            shutil.copyfile(fetched(file), folder / file)
    paths = list(map(fetched, weights.weight_files(files)))
    if paths[0].name == weights.SAFE:
        paths[0].rename(folder / weights.SAFE)
    else:
        weights.write_weights(weights.read_weights(downloads), folder / weights.SAFE)


def _from_tag(name: str, folder: Path, downloads: Path) -> None:
    architecture, _, tag = name.partition(":")
    architecture = architecture.replace("/", "-")
    if architecture not in open_clip.list_models():
        known = ["tiny", "vit-minilm", *(":".join(pair) for pair in open_clip.list_pretrained())]
        hint = suggestion(name, known) or (f" Did you mean '{_HF}{name}'?" if "/" in name else "")
        raise InputError(
            f"Unknown backbone {name!r}.{hint} A backbone is hf:REPOSITORY, timm:NAME, "
            "local-dir:FOLDER, open_clip's NAME:TAG or hf-hub:REPOSITORY, vit-minilm or tiny."
        )
    model = open_clip.get_model_config(architecture)
    pretrained = open_clip.get_pretrained_cfg(architecture, tag)
    if not pretrained:
        tags = open_clip.list_pretrained_tags_by_model(architecture)
        raise InputError(
            f"The backbone {name!r} needs the tag of its weights, as {architecture}:TAG."
            f"{suggestion(tag, tags)} Known tags: {listing(tags, 12) or 'none'}."
        )
    if pretrained.get("quick_gelu"):
        # OpenAI's weights load without complaint into a GELU model, and give worse features.
        model["quick_gelu"] = True
    preprocess = {key: pretrained[key] for key in _PREPROCESS_KEYS if key in pretrained}
    config = {"model_cfg": model, "preprocess_cfg": preprocess}
    _write_open_clip(
        folder, config, download_pretrained(pretrained, cache_dir=downloads), downloads
    )


def _write_open_clip(
    folder: Path, config: dict[str, Any], checkpoint: str, downloads: Path
) -> None:
    text = config["model_cfg"]["text_cfg"]
    for key, loader in (("hf_model_name", AutoConfig), ("hf_tokenizer_name", AutoTokenizer)):
        if text.get(key):
            part = loader.from_pretrained(text[key], cache_dir=downloads, trust_remote_code=False)
            part.save_pretrained(folder)
    state = open_clip.factory.load_state_dict(checkpoint, weights_only=True)
    weights.write_weights(state, folder / store.WEIGHTS)
    (folder / store.CONFIG).write_text(json.dumps(config))
