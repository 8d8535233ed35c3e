"""Fills the templates. A page has no script, and its policy forbids every request."""

import base64
from collections.abc import Sequence
from pathlib import Path, PurePath
from string import Template
from typing import Any

import tomlkit
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedprompt.common.errors import counted
from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.loading import flatten
from fedprompt.common.settings.rules import drop_unused
from fedprompt.common.settings.study import SHARED_CODEBOOK, Study, method_sections
from fedprompt.server import warnings
from fedprompt.server.diagnostics.base import diagnostics_of
from fedprompt.server.history import History, Record
from fedprompt.server.report import clinical, drawing, figures, formatting, tables, tripod
from fedprompt.server.report.findings import cautions, findings
from fedprompt.server.report.results import Results
from fedprompt.server.run_folder import timestamp

# A longer table shows the rows that most need a look, and folds the whole away.
_MOST_ROWS, _LEADING_ROWS = 30, 12
_LOCAL_DIR = "local-dir:"


def render(history: History) -> str:
    study, results = history.study, Results.of(history)
    classes, sites = tables.class_rows(history, results), tables.site_rows(history, results)
    diagnostics = diagnostics_of(study.spec, study.secure_aggregation)
    details = history.rounds[-1]["method"] if history.rounds else {}
    with drawing.style():
        drawn = {
            "curves": figures.curves(history, results),
            "confusion": figures.confusion(study.classes, results),
            "sites": figures.site_spread(sites) if len(sites) > _MOST_ROWS else None,
            "method": diagnostics.picture(history) if history.rounds else None,
        }
        svgs = {name: figure and drawing.svg(figure, study) for name, figure in drawn.items()}
    scores = _clinical_scores(history)
    template = environment().get_template("report.html")
    return template.render(
        history=history,
        clinical=scores and clinical.sections(study, scores),
        checklist=tripod.items(history, scores),
        study=study,
        method=study.spec.title,
        description=Template(study.spec.description).safe_substitute(details),
        method_caption=diagnostics.caption(),
        is_reference=bool(study.spec.reference),
        results=results,
        warnings=warnings.of_summary(study, history.summary) if history.summary else [],
        findings=list(findings(results, sites, study)),
        cautions=list(cautions(history, results)),
        figures=svgs,
        classes=classes,
        leading_classes=_weakest_classes(classes),
        classes_csv=tables.classes_csv(classes),
        is_numbered=len(classes) > figures.MOST_NAMED,
        mistakes=tables.mistakes(study.classes, results),
        sites=sites,
        leading_sites=_notable_sites(sites),
        sites_csv=tables.sites_csv(sites),
        study_file=study_file(study),
        written=timestamp(),
    )


def companions(history: History) -> dict[str, bytes]:
    """The files that go with a finished study's report, by name."""
    if history.summary is None:
        return {}
    scores = _clinical_scores(history)
    texts = {"warnings": warnings.of_summary(history.study, history.summary)}
    card = environment().get_template("model-card.html")
    page = card.render(history=history, study=history.study, scores=scores, **texts)
    found = {"model-card.html": page.encode(errors="backslashreplace")}
    return found | (clinical.tables(scores) if scores else {})


def _clinical_scores(history: History) -> Record | None:
    """In the form that `evaluate` has them."""
    evidence = history.evidence
    if not evidence or not evidence["pooled"]:
        return None
    return dict(evidence["pooled"]) | {key: evidence[key] for key in ("sites", "calibration")}


def _weakest_classes(rows: Sequence[tables.ClassRow]) -> list[tables.ClassRow]:
    if len(rows) <= _MOST_ROWS:
        return []
    return sorted(rows, key=lambda row: row.recall.value if row.recall else 2)[:_LEADING_ROWS]


def _notable_sites(rows: Sequence[tables.SiteRow]) -> list[tables.SiteRow]:
    if len(rows) <= _MOST_ROWS:
        return []
    weakest = sorted(rows, key=lambda row: row.accuracy.value if row.accuracy else 2)
    remarked = [row for row in weakest if row.remarks][: _LEADING_ROWS // 2]
    return [*remarked, *(row for row in weakest if row not in remarked)][:_LEADING_ROWS]


def environment() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "bound": formatting.bound,
        "counted": counted,
        "duration": formatting.duration,
        "number": formatting.number,
        "percent": formatting.percent,
        "size": formatting.size,
    }
    return templates


def files(study: Study, scores: Record) -> dict[str, bytes]:
    template = environment().get_template("evaluation.html")
    page = template.render(
        study=study, clinical=clinical.sections(study, scores), written=timestamp()
    )
    return clinical.tables(scores) | {"report.html": page.encode(errors="backslashreplace")}


def study_file(study: Study) -> str:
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
