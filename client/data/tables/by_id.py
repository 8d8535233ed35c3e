"""Finds each patient's files by an id that begins the name of a folder or a file."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from fedprompt.client.data.tables.reading import Table
from fedprompt.common.language.names import fold_name, normalize_label

_WORD = re.compile(r"[^\W_]+")


def best_id_column(
    table: Table, columns: Iterable[int], named: Container[int], names: Sequence[str]
) -> int | None:
    """Of `columns`, the one that finds the most files, and of those the one with the most ids.

    `named` are those that are named like an id, and their files count twice. A label or a
    hospital's code can begin the files' `names` too, but has many rows for each value.
    """
    finds: dict[int, tuple[int, int]] = {}
    for column in columns:
        cells, is_named = table.cells(column), column in named
        ids = {*cells} - {""}
        if is_named or 2 * len(ids) > len(cells):
            found = files_by_id(ids, names)
            if found and (is_named or 4 * len(found) > len(ids)):
                finds[column] = ((1 + is_named) * sum(map(len, found.values())), len(found))
    return max(finds, key=finds.__getitem__, default=None)


def files_by_id(ids: Iterable[str], names: Sequence[str]) -> dict[str, list[str]]:
    """The files of each id that has any. An id ends at a word's end, and the longest one wins.

    So `B22-10` never takes `B22-101`. Ids are sought at the depth that has most of them, which
    keeps patient 7 from taking every other patient's slice `7.dcm`.
    """
    keys = {each: normalize_label(each) for each in ids}
    wanted = {*keys.values()} - {""}
    steps = {step: _leading_id(step, wanted) for name in names for step in name.split("/")}
    # For each depth and id, the folders in which it is found.
    parents: dict[int, dict[str, set[tuple[str, ...]]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        for depth, step in enumerate(path := name.split("/")):
            if key := steps[step]:
                parents[depth][key].add(tuple(path[:depth]))
    usual = max(
        sorted(parents), key=lambda d: sum(1 / len(p) for p in parents[d].values()), default=0
    )
    # Numbers that recur in about as many folders as there are numbers count slices, not patients.
    recurring = {k: own for k, own in parents[usual].items() if k.isdecimal() and len(own) > 1}
    folders = {folder for own in recurring.values() for folder in own}
    if 2 * min(len(folders), len(recurring)) > len(parents[usual]):
        return {}
    found = defaultdict(list)
    for name in names:
        own = [steps[step] for step in name.split("/")]
        elsewhere = (key for key in own if key and not key.isdecimal())
        if key := "".join(own[usual : usual + 1]) or next(elsewhere, ""):
            found[key].append(name)
    return {each: found[key] for each, key in keys.items() if key in found}


def _leading_id(step: str, wanted: Container[str]) -> str:
    text = fold_name(step)
    ends = [len(text), *reversed([word.end() for word in _WORD.finditer(text)])]
    return next((key for end in ends if (key := normalize_label(text[:end])) in wanted), "")
