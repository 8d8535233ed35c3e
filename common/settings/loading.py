"""Turns a study file and overrides into a checked `Study`."""

import reprlib
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fedprompt.common.errors import InputError, suggestion
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.user_files import read_mapping
from fedprompt.common.language.codebook import AUTO, find_builtin
from fedprompt.common.methods import registry
from fedprompt.common.methods.registry import DEFAULT_METHOD
from fedprompt.common.methods.spec import Capability, Method
from fedprompt.common.migrations import REMOVED_SETTINGS
from fedprompt.common.settings import rules
from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.defaults import (
    DECIDING_KEYS,
    Values,
    default_values,
    inherit_from_model,
)
from fedprompt.common.settings.section import STORED, Section, choices
from fedprompt.common.settings.study import (
    POLICY_PRESETS,
    Study,
    codebook_keys,
    method_sections,
)

_ONLY = "only"
_LONGEST_SHOWN = 300
_ALWAYS_NAMES = ("data.path", "data.sheet", "data.image_folder", "data.blank_label")
# Settings that may be typed with commas, and the one word that each takes in place of a list.
_LISTS = {"classes": None, "sites": None, "data.series": None, "partition.novel_classes": "half"}
_LISTS |= dict.fromkeys(("oneshot.layers", "probe.layers", "evidence.subgroups"), AUTO)
_BUILT_IN_BACKBONES = ("tiny", "vit-minilm")


@cache
def fields() -> dict[str, FieldInfo]:
    """Every setting, by its dotted key."""
    plain = {name: field for name, field in Study.model_fields.items() if name not in _sections()}
    return plain | {
        f"{section}.{name}": field
        for section, schema in _sections().items()
        for name, field in schema.model_fields.items()
    }


@cache
def _sections() -> dict[str, type[Section]]:
    return {
        name: field.annotation
        for name, field in Study.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    } | method_sections()


def given_values(
    study_file: Path | None, overrides: Mapping[str, Any], method: str = DEFAULT_METHOD
) -> Values:
    """What the user set. Paths count from the file's folder, or for overrides from here.

    `method` picks the file's `[only.NAME]` table where neither of them names one.
    """
    (values, only), flags = read_study_file(study_file), checked_values(overrides)
    if not only:
        return values | flags
    chosen = _validate({"method": (values | flags).get("method", method)})
    return values | own_values(chosen.method, only) | flags


def own_values(variant: str, only: Mapping[str, Values]) -> Values:
    """A variant's settings among the `[only.NAME]` tables. It inherits those that it can honour."""
    section, method, _ = registry.lineage(variant)
    inherited = rules.drop_unused(only.get(section, {}), method)
    return inherited | only.get(method, {}) | only.get(variant, {})


def checked_values(nested: Mapping[str, Any], folder: Path = Path()) -> Values:
    """Settings by their dotted keys, with paths made absolute. Unknown keys are refused."""
    values = flatten(nested)
    # Checked here, since any later message would quote the value.
    if {*str(values.get("data.pacs"))} & {*"@?"}:
        raise InputError(
            "data.pacs takes an address without credentials or a query. Set FEDPROMPT_PACS_TOKEN, "
            "or FEDPROMPT_PACS_USER and FEDPROMPT_PACS_PASSWORD."
        )
    return _resolve_paths(values, folder)


def read_study_file(path: Path | None) -> tuple[Values, dict[str, Values]]:
    """The settings for any method, and those of each `[only.NAME]` table."""
    if path is None:
        return {}, {}
    content = read_mapping(path, "study file")
    only: dict[str, Values] = {}
    for key in [key for key in content if spelled(key) == _ONLY]:
        tables = content.pop(key)
        if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
            raise InputError(f"In {path}, `only` takes a table for a method, such as [only.capt].")
        for typed, table in tables.items():
            if (name := registry.parse_variant(typed)) in only:
                raise InputError(f"[only.{name}] is given twice in {path}.")
            only[name] = _file_values(table, path.parent)
            if "method" in only[name]:
                raise InputError(
                    f"[only.{name}] in {path} cannot set the method. The table's name chooses it."
                )
    return _file_values(content, path.parent), only


def _file_values(nested: Mapping[str, Any], folder: Path) -> Values:
    """TOML has no null, so "none" unsets, unless it names a sheet, a folder or an existing file."""
    values = flatten(nested)
    if "data.pacs" in values:  # The file may be someone else's, and the PACS gets the credentials.
        raise InputError("A study file cannot name a PACS. Give it with --set data.pacs=ADDRESS.")
    for key, value in values.items():
        if isinstance(value, str) and key not in _ALWAYS_NAMES and _unsets(key, value):
            is_file = (
                key in (*codebook_keys(), "partition.policy") and (folder / value.strip()).is_file()
            )
            values[key] = value if is_file else fields()[key].default
    return checked_values(values, folder)


def _unsets(key: str, text: str) -> bool:
    return (
        text.strip().lower() == "none" and fields()[key].default in (None, ()) and key != "classes"
    )


def resolve(values: Values, defaults: Values | None = None) -> Study:
    """The checked study that `values` make, on top of `defaults` or else those of their method."""
    if path := values.get("given_model"):
        model = read_given_model(path)
        # Without any path in it: the file may be someone else's.
        stored = flatten(model.study.shareable().model_dump()) | {"given_study": model.origin}
        return _validate(inherit_from_model(stored, values), STORED)
    if values.get("given_study"):
        raise InputError("given_study is read from the given model, and cannot be set.")
    used = rules.drop_unused(values)
    chosen = _validate({key: used[key] for key in DECIDING_KEYS if key in used})
    defaults = defaults or default_values(chosen, used)
    study = _validate(defaults | _with_own_prior_weight(used, chosen.spec))
    if unused := [key for key in values if key not in used]:
        rules.require_honoured(_validate(defaults | values), study, unused)
    if study.backbone.model.startswith(rules.TIMM):
        rules.require_capabilities(study, [Capability.PROMPTS])
    rules.require_compatible(study)
    if not study.is_private and study.privacy != chosen.privacy and "privacy.epsilon" not in values:
        raise InputError("The privacy settings do nothing without privacy.epsilon. Set it too.")
    return study


def read_given_model(path: str) -> ModelFile:
    """Reads an exported model, or the model of a run folder."""
    file = Path(path) / "model.safetensors" if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise InputError(
            f"{path} is neither an exported model nor a run folder with a model.safetensors."
        )
    return ModelFile.read(file)


def amend(study: Study, values: Values) -> Study:
    """The study with `values` changed. One that was stored beyond a limit is not held to them."""
    changes = _with_own_prior_weight(values, study.spec)  # It names a method that is not installed.
    amended = flatten(study.model_dump()) | changes
    try:
        require_within_limits(study)
    except InputError:
        return _validate(amended, STORED)
    return _validate(amended)


def require_within_limits(study: Study) -> None:
    """Raises `InputError` if a stored study is beyond a limit, since sites would refuse it."""
    _validate(flatten(study.model_dump()))


def _with_own_prior_weight(values: Values, method: Method) -> Values:
    """A method may have its own key for the loss for long tails, which the common one sets too."""
    if (own := method.key("prior_weight")) and "training.prior_weight" in values:
        return {own: values["training.prior_weight"]} | values
    return values


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or a bare word, and `none` unsets."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as training.epochs=2, not {assignment!r}.")
    if spelled(key) in REMOVED_SETTINGS:  # `flatten` judges its value.
        return spelled(key), text
    key = _known_key(key)
    if _unsets(key, text):
        return key, fields()[key].default
    # A sentence may begin with its {}.
    if text.startswith(("[", '"', "'") if key == "wording.sentence" else ("[", "{", '"', "'")):
        try:
            return key, tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"The value of {key} is not valid TOML: {text}") from error
    if key == "partition.novel_classes" and not text:
        return key, ()
    is_list = key in _LISTS and text.lower() != _LISTS[key]
    return key, text.split(",") if is_list else text


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Values:
    """Turns nested tables into dotted keys, and refuses a key that is unknown or given twice."""
    values: Values = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if spelled(key) in REMOVED_SETTINGS:
            _require_former_default(spelled(key), value)
            continue
        if isinstance(value, Mapping) and spelled(key) in _sections():
            found = flatten(value, f"{key}.")
        else:
            found = {_known_key(key): value}
        if twice := found.keys() & values.keys():
            raise InputError(f"The setting {min(twice)!r} is given twice.")
        values |= found
    return values


def _require_former_default(key: str, value: object) -> None:
    """A file may still hold a removed setting, as long as it asks for what is now always done."""
    default = REMOVED_SETTINGS[key]
    with suppress(ValidationError):
        if TypeAdapter(type(default)).validate_python(value) == default:
            return
    raise InputError(
        f"The setting {key} has been removed: it is always {default!r}, and cannot be {value!r}. "
        "Leave it out."
    )


def spelled(key: str) -> str:
    """A typed key as the schema spells it."""
    return key.strip().lower().replace("-", "_")


def _known_key(typed: str) -> str:
    key = spelled(typed)
    if key in fields():
        return key
    if key in _sections():
        example = next(iter(_sections()[key].model_fields))
        raise InputError(f"{typed!r} is a section. Set one of its keys, such as '{key}.{example}'.")
    if key.startswith("data.aliases."):
        raise InputError("Give all aliases at once, as in data.aliases=mel=melanoma,nv=nevus.")
    if key.startswith("wording.names."):
        raise InputError("Give all names at once, as in wording.names=mel=melanoma,nv=mole.")
    elsewhere = [known for known in fields() if known.split(".")[-1] == key.split(".")[-1]]
    section, _, last = key.rpartition(".")
    if elsewhere:
        hint = f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    elif section in _sections():  # Whole keys would all look alike, for the section they share.
        hint = suggestion(last, _sections()[section].model_fields)
    else:
        hint = suggestion(key, [*fields(), *_sections()])
    raise InputError(
        f"Unknown setting {typed!r}.{hint or ' See docs/reference/settings.md for all of them.'}"
    )


def _resolve_paths(values: Values, folder: Path) -> Values:
    located = dict(values)
    for key in ("data.path", *codebook_keys()):
        if isinstance(values.get(key), str | Path) and (typed := str(values[key]).strip()):
            is_data = key == "data.path"
            located[key] = data_path(typed, folder) if is_data else _absolute(typed, folder, key)
            name = AUTO if spelled(typed) == AUTO else find_builtin(typed)
            if not is_data and name and not Path(located[key]).is_file():
                located[key] = name
    if isinstance(policy := values.get("partition.policy"), str | Path) and str(policy).strip():
        is_preset = isinstance(policy, str) and spelled(policy) in POLICY_PRESETS
        typed, key = str(policy).strip(), "partition.policy"
        located[key] = spelled(typed) if is_preset else _absolute(typed, folder, key)
    if isinstance(given := values.get("given_model"), str | Path) and str(given).strip():
        located["given_model"] = _absolute(str(given).strip(), folder, "given_model")
    if isinstance(model := values.get("backbone.model"), str):
        located["backbone.model"] = backbone_name(model, folder)
    return located


def named_files(values: Values) -> dict[str, str]:
    """The settings that name a file for the coordinator to read, each with its path."""
    paths = {key: str(values[key]) for key in ("given_model", *codebook_keys()) if values.get(key)}
    return {
        key: path
        for key, path in paths.items()
        if key == "given_model" or path not in (AUTO, find_builtin(path))
    }


def data_path(typed: str, folder: Path = Path()) -> str:
    """`DATA` made absolute: a path, `public:NAME` or `public:NAME:FOLDER`."""
    if not typed.lower().startswith(PUBLIC):
        return _absolute(typed, folder, "data.path")
    name, _, place = typed[len(PUBLIC) :].partition(":")
    return f"{PUBLIC}{name.strip()}" + (place and f":{_absolute(place, folder, 'data.path')}")


def backbone_name(typed: str, folder: Path = Path()) -> str:
    """One spelling for each backbone, with a `local-dir:` made absolute."""
    name = typed.strip()
    kind, colon, rest = name.partition(":")
    if colon and spelled(kind) in ("hf", "hf_hub", "timm", "local_dir"):
        name = f"{spelled(kind).replace('_', '-')}:{rest.strip()}"
    if name.startswith("local-dir:"):
        return "local-dir:" + _absolute(name.removeprefix("local-dir:"), folder, "backbone.model")
    return name.lower() if name.lower() in _BUILT_IN_BACKBONES else name


def _absolute(typed: str, folder: Path, key: str) -> str:
    if any(character < " " for character in typed):
        raise InputError(f"{key} = {typed!r} holds a control character. Use forward slashes.")
    try:
        return str((folder / Path(typed).expanduser()).resolve())
    except RuntimeError as error:
        raise InputError(f"{key} = {typed!r} cannot be followed: {error}") from error


def _validate(values: Values, context: object = None) -> Study:
    registry.method(registry.normalize_name(values.get("method", DEFAULT_METHOD)))
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Study.model_validate(nested, context=context)
    except ValidationError as error:
        raise InputError(_explain(error, values)) from error


def _explain(error: ValidationError, values: Values) -> str:
    problem = error.errors()[0]
    place = [str(part) for part in problem["loc"]]
    key = place[0] if place[0] in fields() else ".".join(place[:2])
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if key not in fields():
        return f"Bad settings in [{key}]: {reason}."
    value, words = values.get(key), choices(fields()[key].annotation)
    if key == "format":
        return f"The study has format {value!r}; this release reads format 1. Upgrade fedprompt."
    if problem["type"] == "literal_error":
        hint = suggestion(str(value), words)
        return f"Unknown {key} {value!r}.{hint} Choose from: {', '.join(words)}."
    if problem["type"] == "tuple_type":
        reason = 'it should be a list, such as ["melanoma", "nevus"]'
    alternatives = "".join(f", or {word!r}" for word in words)
    shown = repr(value) if len(repr(value)) <= _LONGEST_SHOWN else reprlib.repr(value)
    return f"Bad setting {key} = {shown}: {reason}{alternatives}."
