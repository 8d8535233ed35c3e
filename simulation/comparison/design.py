"""What a comparison runs, and `comparison.json`, which remembers it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fedprompt.common import migrations
from fedprompt.common.errors import InputError, suggestion
from fedprompt.common.files import storage
from fedprompt.common.methods import registry
from fedprompt.common.methods.registry import lineage, method_of, parse_variant
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import checked_values, own_values, read_study_file, resolve
from fedprompt.common.settings.rules import drop_unused
from fedprompt.server.run_folder import RunFolder

FILE = "comparison.json"
_SEEDS, _MOST_SEEDS = 3, 1000
# With these a method would get other images than the rest, or another machine.
SAME_FOR_ALL = ("method", "seed", "classes", "data.", "partition.", "compute.")


@dataclass(frozen=True)
class Design:
    """The settings that the user gave. The resolved ones are in each run's `run.json`."""

    # The methods and variants, in the order of the table.
    names: list[str] = field(default_factory=list)
    seeds: int = _SEEDS
    shared: Values = field(default_factory=dict)
    only: dict[str, Values] = field(default_factory=dict)
    # Whether the tables show validation scores. It is kept, so that tuning never shows test scores.
    validation: bool = False

    @classmethod
    def read(cls, out: Path) -> "Design":
        if not (out / FILE).is_file():
            raise InputError(f"{out} is not a comparison: it has no {FILE}.")
        content = storage.read_json(out / FILE, migrations.COMPARISON)
        try:
            return cls(
                names=list(map(parse_variant, content["names"])),
                seeds=int(content["seeds"]),
                shared=_drop_removed(content["shared"]),
                only={parse_variant(n): _drop_removed(own) for n, own in content["only"].items()},
                validation=bool(content.get("validation")),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{out / FILE} is damaged.") from error

    def write(self, out: Path) -> None:
        storage.write_json(
            out / FILE, json.loads(json.dumps(asdict(self), default=str)), migrations.COMPARISON
        )

    def amended(
        self,
        study_file: Path | None,
        methods: Sequence[str] | None,
        seeds: int | None,
        settings: Mapping[str, Any],
    ) -> "Design":
        """The design after another command. A key of `settings` may be `NAME:KEY`, for one name."""
        design = self._merge(study_file, methods, settings)
        design = design if seeds is None else replace(design, seeds=seeds)
        design._check(Design(design.names)._merge(study_file, None, settings).only)
        return design

    def inherited(self, study_file: Path, settings: Mapping[str, Any]) -> list[str]:
        """The settings in force that neither the file nor `settings` holds, as `[NAME:]KEY`."""
        given = Design(self.names)._merge(study_file, None, settings)
        return [key for key in self.shared if key not in given.shared] + [
            f"{name}:{key}"
            for name, values in self.only.items()
            if any(name in lineage(each) for each in self.names)
            for key in values
            if key not in given.only.get(name, {})
        ]

    def _merge(
        self, study_file: Path | None, methods: Sequence[str] | None, settings: Mapping[str, Any]
    ) -> "Design":
        in_file, only_in_file = read_study_file(study_file)
        flags = checked_values({key: value for key, value in settings.items() if ":" not in key})
        only: dict[str, Values] = {}
        for name, values in (*self.only.items(), *only_in_file.items()):
            only.setdefault(name, {}).update({k: v for k, v in values.items() if k not in flags})
        shared = self.shared | in_file | flags
        shared.pop("method", None)
        names = _parse_names(methods, flags) or self.names or _default_names(shared)
        for typed, value in settings.items():
            if ":" in typed:
                name, _, key = typed.partition(":")
                name = _require_compared(parse_variant(name), names)
                only.setdefault(name, {}).update(checked_values({key: value}))
        return replace(self, names=names, shared=shared, only=only)

    def values(self, name: str, seed: int | None = None) -> Values:
        """The settings for a run of `name`, as far as its method can honour them."""
        values = self.shared | own_values(name, self.only) | {"method": method_of(name)}
        return drop_unused(values) | ({} if seed is None else {"seed": seed})

    @property
    def seed_numbers(self) -> range:
        first = resolve({"seed": self.shared.get("seed", 0)}).seed
        return range(first, first + self.seeds)

    def runs(self, out: Path) -> Iterator[tuple[str, int, RunFolder]]:
        """Seed by seed, so that an unfinished comparison has all methods on as many seeds."""
        for seed in self.seed_numbers:
            for name in self.names:
                yield name, seed, RunFolder(out / name / f"seed-{seed}")

    def _check(self, given: Mapping[str, Values]) -> None:
        """`given` is what this command sets for single methods. They must honour all of that."""
        if not 1 <= self.seeds <= _MOST_SEEDS:
            raise InputError(f"--seeds takes a number from 1 to {_MOST_SEEDS}, not {self.seeds}.")
        for name in self.names:
            if name != method_of(name) and not self.only.get(name):
                raise InputError(
                    f"The variant {name} has no settings of its own. Give it some with "
                    f"--set {name}:KEY=VALUE, or under [only.{name}] in the study file."
                )
            for key in own_values(name, self.only):
                if key in SAME_FOR_ALL or key.partition(".")[0] + "." in SAME_FOR_ALL:
                    raise InputError(f"{key} is the same for all methods, so {name} cannot set it.")
            resolve(self.values(name) | own_values(name, given))


def _drop_removed(values: Values) -> Values:
    return {key: value for key, value in values.items() if key not in migrations.REMOVED_SETTINGS}


def _default_names(shared: Values) -> list[str]:
    """All methods, except those that the task, a policy or novel classes may rule out."""
    is_plain = not shared.get("partition.policy") and not shared.get("partition.novel_classes")
    is_ruled_out = bool(shared.get("partition.policy")) and not shared.get("privacy.epsilon")
    return [
        name
        for name, each in registry.installed().items()
        if (is_plain or not each.sums_features)
        and not (each.has_class_weights and is_ruled_out)
        and (shared.get("task") != "multi-label" or "multi-label" in each.tasks)
    ]


def _parse_names(methods: Sequence[str] | None, flags: Values) -> list[str]:
    if methods is None:
        return [parse_variant(str(flags["method"]))] if "method" in flags else []
    if "method" in flags:
        raise InputError(
            "Give the methods with --methods alone, not with the setting `method` too."
        )
    names = [parse_variant(typed) for typed in methods if typed.strip()]
    if not names:
        raise InputError("--methods names none. Join their names with commas.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--methods names {twice[0]} twice.")
    return names


def _require_compared(name: str, names: Sequence[str]) -> str:
    if not any(name in lineage(each) for each in names):
        raise InputError(
            f"A setting is for {name}, which is not compared.{suggestion(name, names)}"
        )
    return name
