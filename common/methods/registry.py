"""The installed methods. Ours and those of other packages come through the same entry point."""

import re
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from fedprompt.common.errors import InputError, first_line, suggestion
from fedprompt.common.methods.spec import Method

GROUP = "fedprompt.methods"
# No dash, which begins a variant's label in a comparison.
NAME = r"[a-z][a-z0-9]{0,39}"
# Every stored study has the sections of these, and tables list them first, in this order.
FIRST_RELEASE = (
    *("promptfl", "fedmgp", "capt", "fedmap", "hybrid", "vpt"),
    *("zeroshot", "local", "probe"),
)


def installed() -> dict[str, Method]:
    return {name: found for name, found in _registered().items() if isinstance(found, Method)}


def method(name: str) -> Method:
    refuse_if_broken(name)
    found = _registered().get(name)
    if not isinstance(found, Method):
        raise InputError(
            f"Unknown method {name!r}.{suggestion(name, installed())} Choose from: "
            f"{', '.join(installed())}. For another, install the package that has it."
        )
    return found


def refuse_if_broken(name: str) -> None:
    if isinstance(found := _registered().get(name), str):
        raise InputError(f"The method {name} is installed, but cannot be used: {found}.")


def spelled_method(typed: object) -> str:
    name = str(typed).strip().lower()
    return "zeroshot" if re.fullmatch(r"zero[-_ ]shot", name) else name


@cache
def _registered() -> dict[str, Method | str]:
    """Each method, or what is wrong with it. One broken package must not stop the others."""
    points: dict[str, list[EntryPoint]] = {name: [] for name in FIRST_RELEASE}
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        points.setdefault(point.name, []).append(point)
    return {name: _loaded(claims) for name, claims in points.items()}


def _loaded(claims: list[EntryPoint]) -> Method | str:
    claims = [point for point in claims if point.module.startswith(f"{__package__}.")] or claims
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
    from fedprompt.common.settings.study import Study

    if not re.fullmatch(NAME, found.name) or found.name in {*Study.model_fields, *dir(Study)}:
        return "its name must be small letters and digits, and not that of a study's setting"
    try:
        keys = found.settings().model_dump()
    except Exception:
        return "its settings must be a Section with a default for each"
    return found if all(map(str.islower, keys)) else "its settings must be named in small letters"
