"""A comparison's tables as text, which the terminal and the report both show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedprompt.common.errors import counted
from fedprompt.common.methods import registry
from fedprompt.common.methods.registry import method_of
from fedprompt.common.settings.study import Study
from fedprompt.server.report.formatting import MISSING, natural_sort_key, prompt_mode
from fedprompt.simulation.comparison.scores import ALONE, Difference, HeldOut, Row, Spread

_MOST_SITES = 8
# With more methods, only the best one is set against the others.
_MOST_PAIRED = 4
_GLOBAL = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "macro_f1": "macro-F1",
    "tail": "tail",
}
_PERSONAL = {"accuracy": "accuracy", "balanced_accuracy": "balanced"}
_PROTOCOL = {"local": "local", "base": "base", "novel": "novel", "hm": "HM", "cm": "CM"}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]


def tables(rows: Sequence[Row], differences: Sequence[Difference]) -> list[Table]:
    """The tables of global and personal scores, and those that the study's design adds."""
    shared = _score_table("Global model", rows, _GLOBAL)
    shared.columns.append("seeds")
    for cells, row in zip(shared.rows, rows, strict=True):
        cells.append(str(len(row.runs)))
    found = [shared, _personal_table(rows)]
    if any(row.spread("cm") for row in rows):
        found.append(_score_table("Base to novel, global model", rows, _PROTOCOL))
        found.append(_score_table("Base to novel, personal models", rows, _PROTOCOL, "personal_"))
    return [*found, *_site_tables(rows), *_difference_tables(differences)]


def caption(
    rows: Sequence[Row], differences: Sequence[Difference], seeds: int, part: HeldOut
) -> list[str]:
    """What the figures are, and what limits them."""
    runs = [run for row in rows for run in row.runs]
    if not runs:
        return ["No run has finished."]
    fewest, most = min(run.images for run in runs), max(run.images for run in runs)
    images = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    lines = [
        f"Last round's scores on {images} {part} images, in percent: "
        "mean ± standard deviation over seeds.",
        "Backbone: "
        + _summarize({r.name: _describe_backbone(r.runs[0].study) for r in rows if r.runs}),
        "Rounds: " + _summarize({r.name: str(r.runs[0].study.rounds) for r in rows if r.runs}),
    ]
    if differences:
        lines.append(
            "A difference is in percentage points, with both models scored on the same patients. "
            "Its 95% interval says how these trained models would differ on other patients. It "
            "leaves out the variation between seeds."
        )
    paired = {name for each in differences for name in (each.method, each.other)}
    finished = [row.name for row in rows if row.runs]
    if len(finished) > 1 and (unpaired := [name for name in finished if name not in paired]):
        lines.append(
            f"No paired difference for {', '.join(unpaired)}: it needs the models' saved outputs "
            f"on the same {part} images, and those are missing."
        )
    methods = dict.fromkeys(method_of(row.name) for row in rows)
    lines += [f"{name}: {why}" for name in methods if (why := registry.method(name).reference)]
    if len(runs) < seeds * len(rows):
        lines.append(f"Unfinished: {counted(seeds * len(rows) - len(runs), 'run')}.")
    if partial := [row.name for row in rows if any(run.is_partial for run in row.runs)]:
        lines.append(f"Some sites' images are missing from the scores of {', '.join(partial)}.")
    trained = (row for row in rows if not registry.method(method_of(row.name)).reference)
    if failed := [row.name for row in trained if any(run.has_failed for run in row.runs)]:
        lines.append(
            "In some run, these methods were near chance, were worse than zero-shot, or never "
            f"predicted one of the classes: {', '.join(failed)}. The runs' own reports say what "
            "to try."
        )
    return lines


def format_spread(spread: Spread | None) -> str:
    """In percent, as in 70.3 ± 0.9."""
    if spread is None:
        return MISSING
    deviation = "" if spread.deviation is None else f" ± {spread.deviation * 100:.1f}"
    return f"{spread.mean * 100:.1f}{deviation}"


def _describe_backbone(study: Study) -> str:
    return (
        f"{study.backbone.shown_name}{prompt_mode(study, ', {}')}, {study.backbone.image_size} px"
    )


def _summarize(values: Mapping[str, str]) -> str:
    """The commonest value, and which rows have another."""
    usual = max(values.values(), key=list(values.values()).count)
    others = [f"{name} {value}" for name, value in values.items() if value != usual]
    return "; ".join([usual, *others]) + "."


def _score_table(
    title: str, rows: Sequence[Row], columns: Mapping[str, str], prefix: str = ""
) -> Table:
    cells = [
        [row.name, *(format_spread(row.spread(prefix + key)) for key in columns)] for row in rows
    ]
    return Table(title, ["method", *columns.values()], cells)


def _personal_table(rows: Sequence[Row]) -> Table:
    table = _score_table("Personal models, each on its site's images", rows, _PERSONAL, "personal_")
    alone = next((row for row in rows if row.name == ALONE), None)
    table.columns.extend(["numbers sent", *(["sites below local"] if alone else [])])
    for cells, row in zip(table.rows, rows, strict=True):
        cells.append(f"{row.runs[0].upload_values:,}" if row.runs else MISSING)
        if alone:
            gains = [] if row is alone else row.gains_over(alone)
            cells.append(f"{sum(gain < 0 for gain in gains)} of {len(gains)}" if gains else MISSING)
    return table


def _site_tables(rows: Sequence[Row]) -> Iterator[Table]:
    """Only the data's own sites are the same ones under every seed."""
    runs = [run for row in rows for run in row.runs]
    sites = sorted({site for run in runs for site in run.sites}, key=natural_sort_key)
    if runs and runs[0].study.partition.scheme == "natural" and len(sites) <= _MOST_SITES:
        cells = [[row.name, *(format_spread(row.at_site(site)) for site in sites)] for row in rows]
        yield Table("Personal models' balanced accuracy by site", ["method", *sites], cells)


def _difference_tables(differences: Sequence[Difference]) -> Iterator[Table]:
    is_short = len({each.other for each in differences}) < _MOST_PAIRED
    pairs: dict[str, dict[str, Difference]] = {}
    for each in differences:
        if is_short or each.method == differences[0].method:
            pairs.setdefault(f"{each.method} - {each.other}", {})[each.score] = each
    cells = []
    for name, own in pairs.items():
        first = own["balanced_accuracy"]
        shown = (
            f"{each.difference * 100:+.1f} ({each.low * 100:+.1f} to {each.high * 100:+.1f})"
            for each in (first, own["accuracy"])
        )
        verdict = "no" if first.low <= 0 <= first.high else "yes"
        cells.append([name, *shown, f"{first.patients:,}", str(first.seeds), verdict])
    if cells:
        columns = ["methods", "balanced", "accuracy", "patients", "seeds", "balanced differs"]
        yield Table("Paired differences of the global models, with 95% intervals", columns, cells)
