"""The name of a method, or of a variant such as `METHOD-fast`, which has settings of its own."""

import re
from collections.abc import Mapping

from fedprompt.common.errors import InputError, suggestion
from fedprompt.common.methods import registry
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.section import dashed

_LABEL = re.compile(r"[a-z0-9.-]{0,49}[a-z0-9]")


def method_of(variant: str) -> str:
    return variant.partition("-")[0]


def lineage(variant: str) -> list[str]:
    """Whose own settings it gets, the weakest first."""
    return [registry.method(method_of(variant)).section, method_of(variant), variant]


def own_values(variant: str, only: Mapping[str, Values]) -> Values:
    return {key: value for name in lineage(variant) for key, value in only.get(name, {}).items()}


def variant_name(typed: str) -> str:
    """One spelling for each, which is fit for a folder."""
    name, methods = dashed(typed), registry.installed()
    if name.replace("-", "") in methods:  # as in zero-shot
        return name.replace("-", "")
    if method_of(name) not in methods:
        registry.refuse_if_broken(method_of(name))
        hint = suggestion(name, methods) or suggestion(method_of(name), methods)
        raise InputError(f"Unknown method {typed!r}.{hint} Choose from: {', '.join(methods)}.")
    if not _LABEL.fullmatch(name.partition("-")[2]):
        raise InputError(
            f"Bad name {typed!r}: after the method, use up to 50 letters, digits, dots and dashes."
        )
    return name
