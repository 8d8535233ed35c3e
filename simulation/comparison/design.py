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
from fedprompt.common.settings.defaults import EDITION, Values
from fedprompt.common.settings.loading import checked_values, read_study_file, resolve
from fedprompt.common.settings.variants import lineage, method_of, own_values, variant_name
from fedprompt.server.run_folder import RunFolder

FILE = "comparison.json"
_SEEDS, _MOST_SEEDS = 3, 1000
# With these a method would get other images than the rest, or another machine.
_SAME_FOR_ALL = ("method", "seed", "classes", "data.", "partition.", "compute.")


@dataclass(frozen=True)
class Design:
    # The methods and variants, in the order of the table.
    names: list[str] = field(default_factory=list)
    seeds: int = _SEEDS
    shared: Values = field(default_factory=dict)
    only: dict[str, Values] = field(default_factory=dict)
    # Whether the tables show validation scores. It is kept, so that tuning never shows test scores.
    validation: bool = False
    # Further seeds and methods get the edition of the defaults that the first ones had.
    defaults: int = EDITION

    @classmethod
    def read(cls, out: Path) -> "Design":
        if not (out / FILE).is_file():
            raise InputError(f"{out} is not a comparison: it has no {FILE}.")
        content = storage.read_json(out / FILE, migrations.COMPARISON)
        try:
            names, only = content["names"], content["only"].items()
            own = {variant_name(name): dict(values) for name, values in only}
            seeds, shared = int(content["seeds"]), dict(content["shared"])
            validation = bool(content.get("validation"))
            if (defaults := int(content.get("defaults", 1))) > EDITION:
                raise InputError(f"{out / FILE} is from a later release. Upgrade fedprompt.")
            return cls(list(map(variant_name, names)), seeds, shared, own, validation, defaults)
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
        """A key of `settings` is for all methods, or as `NAME:KEY` for one."""
        design = self._merged(study_file, methods, settings)
        design = design if seeds is None else replace(design, seeds=seeds)
        design._check()
        return design

    def inherited(self, study_file: Path, settings: Mapping[str, Any]) -> list[str]:
        """The settings in force that neither the file nor `settings` holds, as `[NAME:]KEY`."""
        given = Design(self.names)._merged(study_file, None, settings)
        return [key for key in self.shared if key not in given.shared] + [
            f"{name}:{key}"
            for name, values in self.only.items()
            if any(name in lineage(each) for each in self.names)
            for key in values
            if key not in given.only.get(name, {})
        ]

    def _merged(
        self, study_file: Path | None, methods: Sequence[str] | None, settings: Mapping[str, Any]
    ) -> "Design":
        in_file, only_in_file = read_study_file(study_file)
        flags = checked_values({key: value for key, value in settings.items() if ":" not in key})
        only: dict[str, Values] = {}
        for name, values in (*self.only.items(), *only_in_file.items()):
            only.setdefault(name, {}).update({k: v for k, v in values.items() if k not in flags})
        shared = self.shared | in_file | flags
        shared.pop("method", None)
        names = _names(methods, flags) or self.names or _usual_names(shared)
        for typed, value in settings.items():
            if ":" in typed:
                name, _, key = typed.partition(":")
                name = _compared(variant_name(name), names)
                only.setdefault(name, {}).update(checked_values({key: value}))
        return replace(self, names=names, shared=shared, only=only)

    def values(self, name: str, seed: int | None = None) -> Values:
        seeded = {} if seed is None else {"seed": seed}
        return self.shared | own_values(name, self.only) | {"method": method_of(name)} | seeded

    @property
    def seed_numbers(self) -> range:
        first = resolve({"seed": self.shared.get("seed", 0)}).seed
        return range(first, first + self.seeds)

    def runs(self, out: Path) -> Iterator[tuple[str, int, RunFolder]]:
        """Seed by seed, so that an unfinished comparison has all methods on as many seeds."""
        for seed in self.seed_numbers:
            for name in self.names:
                yield name, seed, RunFolder(out / name / f"seed-{seed}")

    def _check(self) -> None:
        if not 1 <= self.seeds <= _MOST_SEEDS:
            raise InputError(f"--seeds takes a number from 1 to {_MOST_SEEDS}, not {self.seeds}.")
        for name in self.names:
            if name != method_of(name) and not self.only.get(name):
                raise InputError(
                    f"The variant {name} has no settings of its own. Give it some with "
                    f"--set {name}:KEY=VALUE, or under [only.{name}] in the study file."
                )
            for key in own_values(name, self.only):
                if key in _SAME_FOR_ALL or key.partition(".")[0] + "." in _SAME_FOR_ALL:
                    raise InputError(f"{key} is the same for all methods, so {name} cannot set it.")
            resolve(self.values(name), self.defaults)


def _usual_names(shared: Values) -> list[str]:
    """All, but for those that the task, a policy or novel classes may rule out."""
    is_plain = not shared.get("partition.policy") and not shared.get("partition.novel_classes")
    is_ruled_out = bool(shared.get("partition.policy")) and not shared.get("privacy.epsilon")
    return [
        name
        for name, each in registry.installed().items()
        if (is_plain or not each.sums_features)
        and not (each.has_class_weights and is_ruled_out)
        and not (each.single_label_only and shared.get("task") == "multi-label")
    ]


def _names(methods: Sequence[str] | None, flags: Values) -> list[str]:
    if methods is None:
        return [variant_name(str(flags["method"]))] if "method" in flags else []
    if "method" in flags:
        raise InputError("Give the methods with --methods alone, not with --method as well.")
    names = [variant_name(typed) for typed in methods if typed.strip()]
    if not names:
        raise InputError("--methods names none. Join their names with commas.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--methods names {twice[0]} twice.")
    return names


def _compared(name: str, names: Sequence[str]) -> str:
    if not any(name in lineage(each) for each in names):
        raise InputError(
            f"A setting is for {name}, which is not compared.{suggestion(name, names)}"
        )
    return name
