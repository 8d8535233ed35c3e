"""What each row of a table says of its image: a class, or findings."""

import re
import shlex
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from fedprompt.client.data.dataset import Skipped
from fedprompt.client.data.labels import MULTI_LABEL_ADVICE, SeveralLabelsError, means_none
from fedprompt.client.data.tables.cells import is_not_known, unify_spelling
from fedprompt.client.data.tables.one_hot import is_binary, is_no, ticked_rows
from fedprompt.client.data.tables.reading import Table
from fedprompt.common.errors import listing
from fedprompt.common.language.names import closest_class, normalize_label

_FEWEST_TO_COMPARE = 8
_MOST_TYPOS = 3
_LIST = re.compile(r"\[(.*)\]|\{(.*)\}", re.DOTALL)
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;|'"][^,;|]*)""")
_SEPARATORS = ("|", ";", ",", "\n", "+", "/", "&", " and ", " ")


@dataclass(frozen=True, slots=True)
class Target:
    present: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    problem: str = ""  # why the row cannot be used
    is_fault: bool = True

    def skipped(self, name: str, number: int) -> Skipped:
        return Skipped(name, f"row {number} has {self.problem}", self.is_fault)


@dataclass(frozen=True)
class Targets:
    rows: list[Target]
    notes: list[str] = field(default_factory=list)
    # The findings, where each has a column. The table then says nothing of any other.
    columns: tuple[str, ...] = ()


_NO_LABEL = Target(problem="no label")
_SEVERAL = Target(problem="several labels")
_NOT_KNOWN = Target(problem="a label that says it is not known", is_fault=False)


def read_classes(
    path: Path, table: Table, columns: list[int], named: Collection[str], implied: str | None
) -> Targets:
    """`named` are the identities of the labels that the study or an alias makes a class."""
    if len(columns) == 1:
        rows, notes = _from_cells(path, table, columns[0], named)
    else:
        rows, notes = _from_ticks(table, columns)
    if implied:
        rows = [Target((implied,)) if row is _NO_LABEL else row for row in rows]
    elif (count := rows.count(_NO_LABEL)) and (len(columns) > 1 or 10 * count > len(rows)):
        notes.append(
            f"{count} rows have no label. If they are a class of their own, "
            "--set data.blank_label=NAME names it." + f" {MULTI_LABEL_ADVICE}" * (len(columns) > 1)
        )
    return Targets(rows, notes)


def read_findings(table: Table, columns: list[int]) -> Targets:
    if len(columns) > 1 or is_binary(table.columns[columns[0]]):
        return _finding_columns(table, columns)
    cells = table.cells(columns[0])
    apart = split_joined_labels(set(cells) - {""}, is_expected=True)
    every = [label for cell in cells if cell for label in apart[cell]]
    spelling = dict(zip(every, unify_spelling(every), strict=True))
    targets = {"": Target()}
    for cell, labels in apart.items():
        present = tuple(spelling[label] for label in labels if not means_none(label))
        targets[cell] = _NOT_KNOWN if any(map(is_not_known, labels)) else Target(present)
    # Where "none" is written out, a blank is an omission. So is `NA` anywhere.
    says_none = any(targets[cell] == Target() for cell in apart)
    rows = [
        _NO_LABEL if not cell and (says_none or typed) else targets[cell]
        for cell, typed in zip(cells, table.columns[columns[0]], strict=True)
    ]
    blanks = 0 if says_none else table.columns[columns[0]].count("")
    return Targets(
        rows, [f"{blanks} blank labels are read as having no finding."] if blanks else []
    )


def _finding_columns(table: Table, columns: list[int]) -> Targets:
    clear = {
        r for n in columns if means_none(table.header[n]) for r in ticked_rows(table.columns[n])
    }
    columns = [column for column in columns if not means_none(table.header[column])]
    values = {cell for column in columns for cell in table.columns[column]}
    absent, notes = set(filter(is_no, values)), []
    if not absent:  # Ticks and blanks, or 1 and -1.
        absent = {""} & values or set(filter(is_not_known, values))
        shown = listing([repr(cell) if cell else "a blank" for cell in sorted(absent)])
        notes += [f"No finding's column holds a 0, so {shown} means absent."] if absent else []
    present: list[list[str]] = [[] for _ in table.numbers]
    unknown: list[list[str]] = [[] for _ in table.numbers]
    for column in columns:
        ticks = set(ticked_rows(table.columns[column]))
        for row, cell in enumerate(table.columns[column]):
            if row in ticks:
                present[row].append(table.header[column])
            elif cell not in absent and (cell or row not in clear):
                unknown[row].append(table.header[column])
    if counts := Counter(name for names in unknown for name in names):
        notes.append(
            "A finding that is blank or -1 is not known, and left out of that image's loss and "
            f"scores: {listing([f'{name} in {n} rows' for name, n in counts.items()])}."
        )
    rows = [Target(tuple(has), tuple(may)) for has, may in zip(present, unknown, strict=True)]
    return Targets(rows, notes, tuple(table.header[n] for n in columns))


def _from_ticks(table: Table, columns: list[int]) -> tuple[list[Target], list[str]]:
    rows = [_NO_LABEL] * len(table.numbers)
    for column in columns:
        target = Target((table.header[column],))
        for row in ticked_rows(table.columns[column]):
            rows[row] = target if rows[row] is _NO_LABEL else _SEVERAL
    for column in columns:
        unsure = set(filter(is_not_known, set(table.columns[column])))
        for row, cell in enumerate(table.columns[column]):
            if cell in unsure and rows[row] is _NO_LABEL:
                rows[row] = _NOT_KNOWN
    several = rows.count(_SEVERAL)
    return rows, [f"{several} rows have several labels. {MULTI_LABEL_ADVICE}"] if several else []


def _from_cells(
    path: Path, table: Table, column: int, named: Collection[str]
) -> tuple[list[Target], list[str]]:
    cells, notes = table.cells(column), []
    apart = split_joined_labels(set(cells) - {""}, is_expected=False)
    for number, cell in zip(table.numbers, cells, strict=True):
        if cell and len(apart[cell]) != 1 and normalize_label(cell) not in named:
            raise SeveralLabelsError(
                f"Row {number} of {path} has a list of labels, {cell!r}.",
                "If it is one class, name it in `classes` or data.aliases.",
            )
    unsure = {cell for cell in apart if is_not_known(cell) and normalize_label(cell) not in named}
    if {re.sub(r"\.0+$", "", cell) for cell in apart} == {"-1", "1"}:
        unsure = set()
    if unsure:
        notes.append(
            f"{sum(cell in unsure for cell in cells)} rows are left out, since "
            f"{listing([repr(cell) for cell in sorted(unsure)])} is read as a missing label. "
            f"--set {shlex.quote(f'data.aliases={min(unsure)}=NAME')} makes it a class."
        )
    labels = unify_spelling(["" if cell in unsure else cell for cell in cells])
    targets = {label: Target((label,)) for label in set(labels)} | {"": _NO_LABEL}
    rows = [_NOT_KNOWN if c in unsure else targets[n] for c, n in zip(cells, labels, strict=True)]
    return rows, notes + _typo_notes(table, labels, named)


def _typo_notes(table: Table, labels: list[str], named: Collection[str]) -> list[str]:
    """Notes on labels that only one row has, which are often a typo or a remark."""
    counts = Counter(filter(None, labels))
    common = [label for label, count in counts.items() if count > 1]
    typos = [label for label, n in counts.items() if n == 1 and normalize_label(label) not in named]
    if counts.total() < _FEWEST_TO_COMPARE or not common or 4 * len(typos) > counts.total():
        return []
    notes = []
    for label in typos[:_MOST_TYPOS]:
        near = [name for name in common if label.startswith(name)]
        meant = near[0] if near else closest_class(label, common) or "NAME"
        notes.append(
            f"Only row {table.numbers[labels.index(label)]} has the label {label!r}. If that is "
            f"a slip, --set {shlex.quote(f'data.aliases={label}={meant}')} corrects it."
        )
    return notes


def split_joined_labels(cells: Collection[str], is_expected: bool) -> dict[str, list[str]]:
    """The labels in each of some distinct cells, such as `edema|mass` or `['edema', 'mass']`.

    A class may be called "carcinoma, NOS" or "3+4". So a sign joins labels only if it is a bar,
    if it stands between labels that also occur alone, or if joined labels are expected and it is
    a usual sign for that.
    """
    alone = {normalize_label(cell) for cell in cells}

    def joins(separator: str) -> bool:
        joined = [_pieces(cell, separator) for cell in cells if not _LIST.fullmatch(cell)]
        joined = [
            [normalize_label(piece) for piece in pieces] for pieces in joined if len(pieces) > 1
        ]
        if joined and (separator == "|" or (is_expected and separator in ";,")):
            return True
        if (
            joined
            and is_expected
            and separator == " "
            and all("".join(p).isdigit() for p in joined)
        ):
            return True
        orders = {tuple(pieces) for pieces in joined if separator in ";,"}
        is_shuffled = len(set(map(frozenset, orders))) < len(orders)
        known = sum(alone.issuperset(pieces) and len(set(pieces)) > 1 for pieces in joined)
        # Most names of classes have spaces, and a few are made of others by chance.
        return is_shuffled or known > (len(joined) / 2 if separator == " " else 0)

    separators = list(islice(filter(joins, _SEPARATORS), 1))
    # Those who fill in a table change between these two.
    separators += [each for each in ";," if separators and separators[0] in ";," and joins(each)]
    return {cell: _labels(cell, separators) for cell in cells}


def _labels(cell: str, separators: list[str]) -> list[str]:
    if listed := _LIST.fullmatch(cell):
        items = ("".join(item).strip() for item in _ITEM.findall(listed[1] or listed[2] or ""))
        return list(filter(None, items))
    pieces = [cell]
    for separator in separators:
        pieces = [piece for whole in pieces for piece in _pieces(whole, separator)]
    return pieces


def _pieces(cell: str, separator: str) -> list[str]:
    return [piece.strip() for piece in cell.split(separator) if piece.strip()]
