"""The installed methods. Ours and those of other packages come through the same entry point."""

import re
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from fedprompt.common.errors import InputError, first_line, suggestion
from fedprompt.common.methods.spec import Method
from fedprompt.common.settings.section import dashed

GROUP = "fedprompt.methods"
DEFAULT_METHOD = "fedmap"
# No dash, which begins a variant's label in a comparison.
NAME = r"[a-z][a-z0-9]{0,39}"
# Every stored study has the sections of these, and tables list them first, in this order.
ALWAYS_STORED = (
    *("promptfl", "fedmgp", "capt", "fedmap", "hybrid", "vpt"),
    *("zeroshot", "local", "probe"),
)
# A method's section is an attribute of `Study`, so a method cannot have another attribute's name.
RESERVED_NAMES = frozenset(
    "anchors backbone classes codebook codebooks compute construct copy data dict evidence flag "  # noqa: SIM905
    "folds format json method name partition phases privacy robust rounds schema section seed "
    "shareable sites spec task training validate value wording".split()
)
_VARIANT_LABEL = re.compile(r"[a-z0-9.-]{0,49}[a-z0-9]")


def installed() -> dict[str, Method]:
    """The methods that can be used, by name."""
    return {name: found for name, found in _registered().items() if isinstance(found, Method)}


def has_added_methods() -> bool:
    """Whether another package has added one, so that its code may run in this process."""
    return not all(map(_is_ours, entry_points(group=GROUP)))


def method(name: str) -> Method:
    """The method of that name. Raises `InputError` if it is missing or broken."""
    _refuse_if_broken(name)
    found = _registered().get(name)
    if not isinstance(found, Method):
        raise InputError(
            f"Unknown method {name!r}.{suggestion(name, installed())} Choose from: "
            f"{', '.join(installed())}. For another, install the package that has it."
        )
    return found


def has_prompt_mode(name: str) -> bool:
    """Whether the method trains visual prompts, without which `backbone.prompt_mode` says nothing.

    One that is not installed is taken to have them.
    """
    found = installed().get(name)
    return not found or (found.trains and found.has_visual_prompts)


def _refuse_if_broken(name: str) -> None:
    if isinstance(found := _registered().get(name), str):
        raise InputError(f"The method {name} is installed, but cannot be used: {found}.")


def normalize_name(typed: object) -> str:
    """A method's name as the registry spells it."""
    name = str(typed).strip().lower()
    return "zeroshot" if re.fullmatch(r"zero[-_ ]shot", name) else name


def parse_variant(typed: str) -> str:
    """Checks a name such as `capt` or `capt-fast`, and spells it as its folder is named."""
    name, methods = dashed(typed), installed()
    if name.replace("-", "") in methods:  # as in zero-shot
        return name.replace("-", "")
    if method_of(name) not in methods:
        _refuse_if_broken(method_of(name))
        hint = suggestion(name, methods) or suggestion(method_of(name), methods)
        raise InputError(f"Unknown method {typed!r}.{hint} Choose from: {', '.join(methods)}.")
    if not _VARIANT_LABEL.fullmatch(name.partition("-")[2]):
        raise InputError(
            f"Bad name {typed!r}: after the method, use up to 50 letters, digits, dots and dashes."
        )
    return name


def method_of(variant: str) -> str:
    """The method of a variant: `capt` for `capt-fast`."""
    return variant.partition("-")[0]


def lineage(variant: str) -> list[str]:
    """The names whose `[only.NAME]` tables apply to a variant. A later one overrides an earlier."""
    return [method(method_of(variant)).section, method_of(variant), variant]


@cache
def _registered() -> dict[str, Method | str]:
    """Each method, or what is wrong with it. One broken package must not stop the others."""
    points: dict[str, list[EntryPoint]] = {name: [] for name in ALWAYS_STORED}
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        points.setdefault(point.name, []).append(point)
    return {name: _load(claims) for name, claims in points.items()}


def _is_ours(point: EntryPoint) -> bool:
    return point.module.startswith(f"{__package__}.")


def _load(claims: list[EntryPoint]) -> Method | str:
    claims = list(filter(_is_ours, claims)) or claims
    if not claims:
        return "fedprompt's own installation is out of date. Run `pip install` on it again"
    if len(claims) > 1:
        return f"several packages have it ({', '.join(point.module for point in claims)})"
    (point,) = claims
    try:
        found = point.load()
    except Exception as error:
        return f"loading {point.value} failed ({first_line(error)})"
    if not isinstance(found, Method) or found.name != point.name:
        return f"{point.value} is not a Method of that name"
    if not re.fullmatch(NAME, found.name) or found.name in RESERVED_NAMES:
        return "its name must be small letters and digits, and not that of a study's setting"
    try:
        keys = found.settings().model_dump()
    except Exception:
        return "its settings must be a Section with a default for each"
    return found if all(map(str.islower, keys)) else "its settings must be named in small letters"
