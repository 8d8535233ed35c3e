"""Fills the templates. A page has no script, and its policy forbids every request."""

import base64
from collections.abc import Mapping
from pathlib import Path, PurePath
from string import Template
from typing import Any

import tomlkit
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedprompt.common import glossary
from fedprompt.common.errors import counted
from fedprompt.common.methods import registry
from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.loading import flatten
from fedprompt.common.settings.rules import drop_unused
from fedprompt.common.settings.study import SHARED_CODEBOOK, Study, method_sections
from fedprompt.server import warnings
from fedprompt.server.diagnostics.base import diagnostics_of
from fedprompt.server.history import History, Record
from fedprompt.server.report import clinical, drawing, figures, formatting, survey, tables
from fedprompt.server.report.conclusions import cautions, conclusions
from fedprompt.server.report.results import Results
from fedprompt.server.run_folder import timestamp

_LOCAL_DIR = "local-dir:"
TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "base64": lambda content: base64.b64encode(content).decode(),
    "bound": formatting.bound,
    "counted": counted,
    "duration": formatting.duration,
    "explain_content": glossary.explain_content,
    "explain_terms": glossary.explain_terms,
    "has_prompt_mode": registry.has_prompt_mode,
    "number": formatting.number,
    "percent": formatting.percent,
    "prompt_mode": formatting.prompt_mode,
}


def fill(template: str, **values: object) -> bytes:
    """The page that a file in `templates/` makes of `values`, in UTF-8."""
    page = TEMPLATES.get_template(template).render(values, written=timestamp())
    return page.encode(errors="backslashreplace")


def render(history: History) -> bytes:
    """A study's `report.html`."""
    study, results = history.study, Results.of(history)
    classes, sites = tables.class_rows(history, results), tables.site_rows(history, results)
    diagnostics = diagnostics_of(study.spec, study.secure_aggregation)
    details = history.rounds[-1]["method"] if history.rounds else {}
    with drawing.style():
        drawn = {
            "curves": figures.curves(history, results),
            "confusion": figures.confusion(study.classes, results),
            "sites": figures.site_spread(sites) if len(sites) > tables.MOST_ROWS else None,
            "method": diagnostics.picture(history) if history.rounds else None,
        }
        svgs = {name: figure and drawing.svg(figure, study) for name, figure in drawn.items()}
    scores = _clinical_scores(history)
    return fill(
        "report.html",
        history=history,
        unit=history.unit,
        clinical=scores and clinical.sections(study, scores),
        study=study,
        method=study.spec.title,
        description=Template(study.spec.description).safe_substitute(details),
        method_caption=diagnostics.caption(),
        is_cross_validated=bool(study.fold_count),
        is_reference=bool(study.spec.reference),
        results=results,
        warnings=warnings.of_summary(study, history.summary) if history.summary else [],
        conclusions=list(conclusions(results, sites, study)),
        cautions=list(cautions(history, results)),
        figures=svgs,
        classes=classes,
        leading_classes=tables.leading_rows(
            classes, lambda row: row.recall.value if row.recall else None
        ),
        classes_csv=tables.classes_csv(classes),
        is_numbered=len(classes) > figures.MOST_NAMED,
        mistakes=tables.mistakes(study.classes, results),
        sites=sites,
        leading_sites=tables.notable_sites(sites),
        sites_csv=tables.sites_csv(sites),
        study_file=study_file(study),
    )


def companion_files(history: History) -> dict[str, bytes]:
    """The files that go with a finished study's report, by name."""
    if history.summary is None:
        return {}
    scores = _clinical_scores(history)
    warned = warnings.of_summary(history.study, history.summary)
    card = fill(
        "model-card.html",
        history=history,
        unit=history.unit,
        study=history.study,
        scores=scores,
        warnings=warned,
    )
    return {"model-card.html": card} | (clinical.tables(scores) if scores else {})


def evaluation_files(study: Study, scores: Record) -> dict[str, bytes]:
    """The report and the tables of `fedprompt evaluate`, by name."""
    page = fill(
        "evaluation.html",
        study=study,
        unit=scores["unit"],
        is_cross_validated=False,
        clinical=clinical.sections(study, scores),
    )
    return clinical.tables(scores) | {"report.html": page}


def survey_values(found: Mapping[str, Any]) -> dict[str, Any]:
    """What the template `survey-results.html` needs."""
    rows, remarks = survey.survey_rows(found), survey.survey_remarks(found)
    return {
        "survey": found,
        "rows": rows,
        "remarks": remarks,
        "verdict": survey.survey_verdict(found),
        "picture": survey.survey_picture(found),
    }


def _clinical_scores(history: History) -> Record | None:
    """In the form that `evaluate` has them."""
    evidence = history.evidence
    if not evidence or not evidence["pooled"]:
        return None
    return dict(evidence["pooled"]) | {key: evidence[key] for key in ("sites", "calibration")}


def study_file(study: Study) -> str:
    """The study as a file that repeats it, without the paths of the machine that ran it."""
    values = study.model_dump(mode="json", exclude_none=True)
    for key in (flat := flatten(values)).keys() - drop_unused(flat).keys():
        section, _, name = key.rpartition(".")
        del (values[section] if section else values)[name]
    for method in method_sections().keys() - {study.section}:
        values.pop(method, None)
    if study.codebook_key and study.codebook:
        values[study.section]["codebook"] = study.codebook
    elif study.codebook_key:  # Unset, it might get a built-in one.
        section, _, key = SHARED_CODEBOOK.partition(".")
        values.setdefault(section, {})[key] = "none"
    values["data"].pop("pacs", None)
    values["compute"] = {"precision": study.compute.precision}
    if study.data.path is None:
        del values["partition"], values["compute"]
    sections = {
        name: {key: _without_folders(value) for key, value in section.items()}
        for name, section in values.items()
        if isinstance(section, dict)
    }
    return tomlkit.dumps(values | sections)


def _without_folders(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.startswith(PUBLIC):
        return ":".join(value.split(":")[:2])
    if value.startswith(_LOCAL_DIR):
        return _LOCAL_DIR + PurePath(value.removeprefix(_LOCAL_DIR)).name
    return PurePath(value).name if PurePath(value).is_absolute() else value
