"""Prints lines, tables and scores."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console, OverflowMethod
from rich.table import Column, Table

from fedprompt.common.errors import counted, listing

_COLUMNS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "macro_f1": "macro-F1",
    "head": "head",
    "mid": "mid",
    "tail": "tail",
}


def printable(text: str) -> str:
    """Escapes control characters, so that a file's or a class's name cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def echo(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1, default=vars))


def number_table(first: str, *others: str, overflow: OverflowMethod = "ellipsis") -> Table:
    """An empty table with these titles: a column of names, and then columns of numbers."""
    numbers = (Column(title, justify="right", overflow=overflow) for title in others)
    return Table(Column(first, overflow=overflow), *numbers)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def run_heading(method: str, backbone: str, prompt_mode: str) -> str:
    """It names the prompt mode only if the method has one."""
    from fedprompt.common.methods import registry  # `--help` should not wait for it.

    return f"{method} on {backbone}" + f" ({prompt_mode})" * registry.has_prompt_mode(method)


def print_summary(summary: dict[str, Any] | None, run: Path | None) -> None:
    if summary is None:
        return
    table = number_table("model", *_COLUMNS.values())
    models = {"zero-shot": summary["zero_shot"], "global": summary, "personal": summary["personal"]}
    for name, scores in models.items():
        if name == "global" or scores["images"] or (name == "personal" and not summary["images"]):
            table.add_row(name, *(percent(scores[key]) for key in _COLUMNS))
    heading = (
        f"{run_heading(summary['method'], summary['backbone'], summary['prompt_mode'])}: "
        f"{counted(summary['rounds_completed'], 'round')}, "
        f"{counted(len(summary['sites']), 'site')}, "
        f"{summary['images']} test {summary.get('unit', 'image')}s"
    )
    if folds := summary.get("folds"):
        heading += f" in {folds}-fold cross-validation"
    lines = clinical_lines(summary) + list(_gains(summary["sites"]))
    lines.append(f"A site sends {summary['upload_values']:,} numbers a round.")
    for kind in ("global", "personal") if "base_to_novel" in summary else ():
        scores = summary["base_to_novel"]["test"][kind]
        listed = ", ".join(f"{name} {percent(score)}" for name, score in scores.items())
        lines.append(f"Base to novel, {kind}: {listed}.")
    if refused := summary["refused_updates"]:
        lines.append("Updates left out: " + ", ".join(f"{n} {why}" for why, n in refused.items()))
    if summary["missing"]:
        lines.append(f"The scores lack the test images of {len(summary['missing'])} sites.")
    if summary.get("mean_of_sites"):
        lines.append(
            "These are means of the sites' own rounded scores, since their counts could not be "
            "added up."
        )
        lines.append(
            "Where a score is a mean over classes, each site leaves out the classes in which it "
            "has very few patients."
        )
    elif summary["personal"].get("mean_of_sites"):
        lines.append("The personal scores are means of the sites' own rounded scores.")
    if withheld := summary.get("without_counts"):
        lines.append(
            "These sites sent no counts of right and wrong answers, so the overall scores leave "
            f"them out: {listing(withheld)}."
        )
    if declined := summary.get("declined"):
        rules = [f"{site} ({rule})" for site, rule in declined.items()]
        lines.append(f"Declined the study: {listing(rules)}.")
    if clipped := summary.get("clipped_updates"):
        lines.append(f"Updates that were too large and were scaled down (clipped): {clipped}")
    if summary.get("epsilon") is not None:
        delta = "" if summary.get("delta") is None else f" at delta {summary['delta']:g}"
        lines.append(f"The largest epsilon of any site is {summary['epsilon']:.3f}{delta}.")
        if noise := summary.get("score_noise"):
            lines.append(
                "The scores are noised: each count of patients behind them is off by about "
                f"{noise:.1f}."
            )
        else:
            lines.append("The scores are exact, so the privacy guarantee does not cover them.")
    lines += [f"Warning: {warning}" for warning in summary.get("warnings", ())]
    lines += [f"The run is in {run}"] if run else []
    if run and (report := run / "report.html").exists():
        lines.append(f"Its report is {report}")
    echo(heading)
    console().print(table)
    echo(*lines)


def privacy_unit_line(unit: str | None) -> str:
    """Whom a site's total epsilon is for."""
    if unit == "patient":
        return "That is for one patient, with all of their images."
    return (
        "That is for a patient with one image, since a study that began under release 0.2.0 "
        "protected single images, not patients. That study also sent exact numbers of images and "
        "exact scores."
    )


def clinical_lines(scores: dict[str, Any]) -> list[str]:
    if scores.get("auroc") is None:
        return []
    limits, unit = scores["intervals"], scores.get("unit", "image")
    is_by_patient = scores.get("patients") == scores["images"]
    by = "" if unit != "case" else " by patient" if is_by_patient else " by case"
    errors = [f"{scores['ece']:.3f} for the most probable answer"]
    if (worst := scores.get("worst_class_ece")) is not None:
        errors.insert(0, f"{worst:.3f} for the worst class")
    lines = [
        "Balanced accuracy lies between {:.1%} and {:.1%} (95% interval).".format(
            *limits["balanced_accuracy"]
        ),
        "AUROC{} {:.3f} ({:.3f} to {:.3f}).".format(by, scores["auroc"], *limits["auroc"]),
        f"Calibration error {', and '.join(errors)}.",
    ]
    if not is_by_patient:
        whose = "These are scores of single images, not of patients."
        if unit == "case":
            whose = f"The {scores['images']} cases are of {scores['patients']} patients."
        lines.append(f"{whose} The intervals take into account that a patient can have several.")
    return lines


def _gains(sites: dict[str, Any]) -> Iterator[str]:
    for site, entry in sites.items():
        if entry.get("alone") and "global" in entry:
            models = (entry[kind] for kind in ("alone", "without", "global"))
            own = (percent(each.get("balanced_accuracy")) for each in models)
            yield (
                "{}, balanced accuracy: {} trained alone, {} trained on the other sites only, {} "
                "trained together.".format(site, *own)
            )


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
