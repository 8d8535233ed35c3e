"""Fills the reference of settings, policy rules and commands from the code: `make reference`.

A page is ordinary Markdown. Only what stands between `<!-- generated: WRITER ARGUMENTS -->` and
`<!-- end -->` is replaced, by what the function of that name in `WRITERS` returns.
"""

import ast
import inspect
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import click
import typer

from fedprompt.cli.main import app
from fedprompt.client.gate.policy import Policy
from fedprompt.common.methods import registry
from fedprompt.common.settings.loading import fields, resolve
from fedprompt.common.settings.rules import drop_unused, unused_settings
from fedprompt.common.settings.study import Study, method_sections

FOLDER = Path(__file__).parent
BLOCK = re.compile(r"(<!-- generated: (\w+)([^\n]*) -->\n).*?(<!-- end -->)", re.DOTALL)
COMMANDS: Mapping[str, click.Command] = typer.main.get_command(app).commands
# The kinds of study whose defaults differ from the usual ones.
VARIANTS: dict[str, dict[str, Any]] = {
    "usual": {},
    "tiny": {"backbone.model": "tiny"},
    "private": {"privacy.epsilon": 1},
    "masked": {"secure_aggregation": True},
    "measured": {"anchors": "measured"},
}
# Settings of the papers' methods for which the paper has no value.
OUR_CHOICES = ("capt.mapper_rank", "fedmap.codebook")


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("](docs/", "](../")


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def toml(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value).replace("e-0", "e-")


def shown(value: Any) -> str:
    return "not set" if value in (None, ()) else code([toml(value).strip('"')])


def matching(patterns: Sequence[str]) -> list[str]:
    found = [[key for key in fields() if fnmatchcase(key, pattern)] for pattern in patterns]
    if not all(found):
        raise ValueError(f"One of {patterns} is no setting.")
    return [key for keys in found for key in keys]


@cache
def docstrings(schema: type) -> dict[str, str]:
    """The text below each field. Reading it here spares every command the time."""
    body = ast.parse(inspect.getsource(schema)).body[0].body
    return {
        field.target.id: below.value.value
        for field, below in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def meaning(key: str) -> str:
    section, _, name = key.rpartition(".")
    schemas = {name: field.annotation for name, field in Study.model_fields.items()}
    if name not in (found := docstrings((schemas | method_sections()).get(section, Study))):
        raise ValueError(f"The setting {key} needs a docstring below its field.")
    return found[name]


@cache
def new_studies(variant: str) -> dict[str, Study]:
    """A study with nothing else set, for each method that can run that variant."""
    given = VARIANTS[variant]
    return {
        name: resolve({"method": name} | given)
        for name, spec in registry.installed().items()
        if drop_unused(given, name) == given
        and (variant != "private" or spec.trains or spec.sums_features)
    }


def defaults(key: str, variant: str = "usual") -> dict[str, str]:
    """The setting's default for each method that reads it."""
    section, _, name = key.rpartition(".")
    return {
        method: shown(study.value(key))
        for method, study in new_studies(variant).items()
        if not key.startswith(tuple(unused_settings(study.spec)))
        and (section not in method_sections() or section == study.section)
        and not (section == "training" and study.spec.key(name))  # It has a key of its own.
    }


def summary(by_method: Mapping[str, str]) -> str:
    """The commonest value, and then each other one with its methods."""
    usual, *others = (value for value, _ in Counter(by_method.values()).most_common())
    exceptions = (f"{v} for {code(m for m in by_method if by_method[m] == v)}" for v in others)
    return "; ".join([usual, *exceptions])


def default(key: str) -> str:
    return shown(registry.DEFAULT_METHOD) if key == "method" else summary(defaults(key))


def settings(*patterns: str) -> str:
    rows = [(code([key]), default(key), meaning(key)) for key in matching(patterns)]
    return table(("Key", "Default", "Meaning"), rows)


def paper_settings(pattern: str) -> str:
    """On `tiny`, a method's own settings keep the paper's values."""
    rows = []
    for key in matching([pattern]):
        paper = "-" if key in OUR_CHOICES else summary(defaults(key, "tiny"))
        rows.append((code([key]), default(key), paper, meaning(key)))
    return table(("Key", "Default", "The paper's", "Meaning"), rows)


def changed_defaults(variant: str) -> str:
    rows = []
    for key in (key for key in fields() if key not in VARIANTS[variant]):
        usual, changed = defaults(key), defaults(key, variant)
        if changed.items() - usual.items():
            rows.append((code([key]), summary({m: usual[m] for m in changed}), summary(changed)))
    return table(("Key", "Usual default", "Default here"), rows)


def unused() -> str:
    methods = defaultdict(list)
    for name, spec in registry.installed().items():
        reasons = unused_settings(spec)
        for reason in dict.fromkeys(reasons.values()):
            starts = [start for start in reasons if reasons[start] == reason]
            keys = [s if matching([s + "*"]) == [s] else s + "*" for s in starts]
            methods[code(keys), reason].append(name)
    rows = [(code(names), keys, f"{why.capitalize()}.") for (keys, why), names in methods.items()]
    return table(("Method", "Cannot use", "Why"), rows)


def upper_bounds(kind: Any) -> Iterator[tuple[float, bool]]:
    """Each upper bound within a field's type, and whether the bound itself is allowed."""
    for name in ("le", "lt", "limit"):
        if hasattr(kind, name):
            yield getattr(kind, name), name != "lt"
    parts = (*get_args(kind), *getattr(kind, "metadata", ()), getattr(kind, "annotation", None))
    for part in filter(None, parts):
        yield from upper_bounds(part)


def is_numeric(kind: Any) -> bool:
    return kind in (int, float) or any(map(is_numeric, get_args(kind)))


def limits() -> str:
    keys = defaultdict(list)
    for key, field in fields().items():
        if is_numeric(field.annotation):
            keys[min(upper_bounds(field))].append(key)
    rows = []
    for (bound, is_allowed), names in sorted(keys.items()):
        number = f"{bound:,.10g}" if bound <= 10**6 else f"{bound:g}".replace("+", "")
        rows.append((f"{'At most' if is_allowed else 'Below'} {number}", code(names)))
    return table(("Limit", "Settings"), rows)


def rules(*names: str) -> str:
    rows = []
    for name in names:
        field = Policy.model_fields[name]
        if not (field.description and field.examples):
            raise ValueError(f"The rule {name} needs a docstring and an example.")
        usual = toml("any" if field.default is None else field.default)
        example = f"{name} = {toml(field.examples[0])}"
        rows.append((code([name]), field.description, code([usual]), code([example])))
    return table(("Rule", "What it is", "Default", "Example"), rows)


def command(name: str) -> str:
    found = COMMANDS[name]
    context = click.Context(found, info_name=name)
    found.get_help(context)  # It gives the arguments their help.
    rows = []
    for each in sorted(found.params, key=lambda each: isinstance(each, click.Option)):
        typed, text = each.make_metavar(context), each.help
        if isinstance(each, click.Option):
            typed = " / ".join(each.opts + each.secondary_opts) + f" {typed}" * (not each.is_flag)
            text += " Required." * each.required
            if not each.is_flag and each.default is not None:
                text += f" The default is `{each.default}`."
        rows.append((code([typed]), flags_as_code(text)))
    paragraphs = [flags_as_code(" ".join(part.split())) for part in found.help.split("\n\n")]
    parts = [f"### {name}", *paragraphs, f"```sh\n{found.epilog}\n```"]
    return "\n\n".join(parts + [table(("Argument", "Meaning"), rows)] * bool(rows))


def flags_as_code(text: str) -> str:
    return re.sub(r"(`.*?`)|--[a-z-]+", lambda found: found[1] or code([found[0]]), text)


WRITERS: dict[str, Callable[..., str]] = {
    each.__name__: each
    for each in (settings, paper_settings, changed_defaults, unused, limits, rules, command)
}


def filled(page: Path, names: Iterable[str]) -> str:
    """The page as it should be. It must give each of `names` exactly one place."""
    placed: Counter[str] = Counter()

    def fill(block: re.Match[str]) -> str:
        writer, arguments = WRITERS[block[2]], block[3].split()
        if writer in (settings, paper_settings):
            placed.update(matching(arguments))
        elif writer in (rules, command):
            placed.update(arguments)
        return f"{block[1]}\n{writer(*arguments)}\n\n{block[4]}"

    text = BLOCK.sub(fill, page.read_text(encoding="utf-8"))
    if wrong := [name for name in names if placed[name] != 1]:
        raise ValueError(f"Name each of {wrong} in exactly one `generated` comment of {page}.")
    return text


def pages() -> dict[Path, str]:
    names = {"settings.md": fields(), "policy.md": Policy.model_fields, "commands.md": COMMANDS}
    return {FOLDER / page: filled(FOLDER / page, each) for page, each in names.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
