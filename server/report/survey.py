"""A survey as a table and a picture."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fedprompt.common.errors import listing
from fedprompt.server.report import drawing, formatting

_MOST_NAMED = 8
_STYLES = ("-", "--", ":", "-.")
_NO_TIME = formatting.MISSING


def survey_rows(survey: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """For each site that answered, its cells by the column's title."""
    return {
        site: {
            "Patients": f"{own['patients']:,}",
            "Cases": f"{own['cases']:,}",
            "Images": f"{own['images']:,}",
            "Skipped": f"{own['skipped']:,}",
            "Classes": _classes(own),
            "Mostly": _commonest(own["modality"]),
            "Pixels": _commonest(own["side"]),
            "Backbone": own["backbone"],
            "Device": "GPU" if own["device"] == "cuda" else f"CPU x {own['threads']}",
            "First round": f"{own['first_round_seconds']:,} s"
            if own["first_round_seconds"]
            else _NO_TIME,
        }
        for site, own in survey["sites"].items()
        if not own["problem"]
    }


def survey_remarks(survey: Mapping[str, Any]) -> list[str]:
    """What the table leaves open, but for the flags."""
    remarks, sites = [], survey["sites"]
    for site, own in sites.items():
        if own["problem"]:
            remarks.append(f"{site} {formatting.reason(own['problem'])}.")
        elif lacking := [name for name, has in (own["classes"] or {}).items() if not has]:
            remarks.append(f"{site} has no patients, or too few, of: {listing(lacking, 10)}.")
        if rule := own.get("would_decline"):
            remarks.append(
                f"{site} would decline this {survey['method']} study, under its rule {rule}."
            )
    answered = [own for own in sites.values() if not own["problem"]]
    if answered and not survey["classes"]:
        remarks.append(
            "Give the study's classes to learn which each site has, and what it cannot match."
        )
    if answered and not any(own["backbone"] == "ready" for own in answered):
        shared = [n for n in answered[0]["installed"] if all(n in o["installed"] for o in answered)]
        others = f" All of them have: {listing(shared)}." if shared else ""
        remarks.append(f"No site can run {survey['method']} on {survey['backbone']}.{others}")
    return remarks


def survey_verdict(survey: Mapping[str, Any]) -> str:
    """For a survey without flags: how much that means."""
    sites = survey["sites"].values()
    answered = sum(not own["problem"] for own in sites)
    if answered < 2:
        return f"{'Only one site has' if answered else 'No site has'} answered."
    who = "site" if answered == len(sites) else f"site of the {answered} that answered"
    unchecked = "" if survey["classes"] else " Their labels' spelling was not compared."
    return f"No {who} differs from the others.{unchecked}"


def survey_picture(survey: Mapping[str, Any]) -> bytes | None:
    """An SVG of the sites' brightness and sizes. A flagged site is orange."""
    if not (sites := {name: own for name, own in survey["sites"].items() if not own["problem"]}):
        return None
    with drawing.style():
        figure, (left, right) = drawing.panels(2, 3.3)
        _draw(left, sites, "brightness", "Brightness, from black to white", "Share of pixels")
        _draw(right, sites, "side", "Shorter side, in pixels", "Share of patients")
        if left.get_legend_handles_labels()[0]:
            figure.legend(*left.get_legend_handles_labels(), loc="outside right upper")
        return drawing.stamped_svg(figure, f"Survey of {survey['taken'][:10]}")


def _draw(axes: Axes, sites: Mapping[str, Any], key: str, title: str, share: str) -> None:
    for number, (site, own) in enumerate(sites.items()):
        is_named = own["flags"] or len(sites) <= _MOST_NAMED
        axes.plot(
            np.array(list(own[key].values())) / 100,
            _STYLES[number % len(_STYLES)],
            marker="osD^"[number // len(_STYLES) % 4],
            color=drawing.ORANGE if own["flags"] else drawing.BLUE,
            # Matplotlib would hide a label that begins with an underscore.
            label=f" {drawing.label(site)}{' (flagged)' * bool(own['flags'])}"
            if is_named
            else None,
        )
    axes.set_xticks(range(len(own[key])), list(own[key]), rotation=35, ha="right")
    axes.set(title=title, ylabel=share)
    axes.grid(axis="y")
    drawing.in_percent(axes)


def _classes(own: Mapping[str, Any]) -> str:
    if own["classes"] is None:
        return "withheld" if own["labels"] is None else f"{own['labels']} labels"
    unmatched = f", {own['unmatched_labels']} unmatched" if own["unmatched_labels"] else ""
    return f"{sum(own['classes'].values())} of {len(own['classes'])}{unmatched}"


def _commonest(shares: Mapping[str, int]) -> str:
    return max(shares, key=shares.__getitem__) if any(shares.values()) else formatting.MISSING
