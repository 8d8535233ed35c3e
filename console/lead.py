"""A lead's pages: the sites, the survey, and each study from its form to its report."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Response
from starlette.datastructures import FormData

from fedprompt import api
from fedprompt.common.methods import registry
from fedprompt.common.settings.study import Study
from fedprompt.console.pages import Form, Job, Pages, go_to
from fedprompt.console.runs import FILES, send_file
from fedprompt.server.report.page import survey_values

_MENU = {"/": "Overview", "/survey": "Survey", "/new": "New study"}
# The settings that the forms take as they are typed. One that is left empty keeps its default.
_FIELDS = ("name", "method", "backbone.model", "rounds", "folds", "privacy.epsilon")
# The settings that a ticked box sets, with their values.
_BOXES = {"secure_aggregation": True, "task": "multi-label"}


def lead_app(kit: Path, owner: str) -> FastAPI:
    pages = Pages("Consortium", owner, _MENU)
    app = pages.new_app()

    @app.get("/")
    def overview() -> Response:
        return pages.show("lead/overview.html", status=api.status(kit=kit))

    _add_survey(app, pages, kit)
    _add_form(app, pages, kit)
    _add_studies(app, pages, kit)
    return app


def _add_survey(app: FastAPI, pages: Pages, kit: Path) -> None:
    asking: Job[object] = Job()

    @app.get("/survey")
    def survey() -> Response:
        is_running = asking.is_running
        found = api.latest_survey(kit=kit)
        values = survey_values(found) if found and not is_running else {"survey": None}
        values |= {"problem": asking.problem, "backbone": Study().backbone.model}
        return pages.show("lead/survey.html", is_live=is_running, **values)

    @app.post("/survey")
    def ask(form: Form) -> Response:
        asking.start(lambda: api.survey(kit=kit, settings=_settings(form)))
        return go_to("/survey")


def _add_form(app: FastAPI, pages: Pages, kit: Path) -> None:
    def show_form(form: FormData, problem: str | None = None) -> Response:
        methods = [each for each in registry.installed().values() if not each.reference]
        values = {"form": form, "problem": problem, "methods": methods, "defaults": Study()}
        sites = api.status(kit=kit)["sites"]
        return pages.show("lead/new.html", 400 if problem else 200, sites=sites, **values)

    @app.get("/new")
    def new_study() -> Response:
        given = [("sites", site) for site in api.status(kit=kit)["sites"]]
        if surveyed := api.latest_survey(kit=kit):
            given += [("classes", "\n".join(surveyed["classes"]))]
            given += [("backbone.model", surveyed["backbone"])]
        return show_form(FormData([*given]))

    @app.post("/new")
    def check_or_send(form: Form) -> Response:
        if form.get("step") == "change":
            return show_form(form)
        try:
            if not (sites := form.getlist("sites")):
                raise api.InputError("Choose at least one site.")
            settings = _settings(form) | {"sites": sites, "min_sites": len(sites)}
            checked = api.check_study(kit=kit, settings=settings)
            if form.get("step") != "send":
                method = registry.method(checked["study"]["method"])
                online = api.status(kit=kit)["sites"]
                values = {"form": form, "method": method, "online": online, **checked}
                return pages.show("lead/checked.html", **values)
            return go_to(_path_of(api.submit(kit=kit, settings=settings).study.name))
        except (api.InputError, api.RunError) as error:
            return show_form(form, str(error))


def _add_studies(app: FastAPI, pages: Pages, kit: Path) -> None:
    @app.get("/studies/{name}")
    def study(name: str) -> Response:
        found, online = api.study_progress(name, kit=kit, first=-10), api.status(kit=kit)["sites"]
        return pages.show("lead/study.html", name=name, online=online, files=FILES, **found)

    @app.post("/studies/{name}/stop")
    def stop(name: str) -> Response:
        return go_to(_path_of(api.stop(name, kit=kit)))

    @app.post("/studies/{name}/resume")
    def resume(name: str) -> Response:
        api.submit(kit=kit, settings={"name": name})
        return go_to(_path_of(name))

    @app.get("/studies/{name}/{file}")
    def download(name: str, file: str) -> Response:
        return send_file(file, lambda: api.read_run_file(name, file, kit=kit))


def _settings(form: FormData) -> dict[str, Any]:
    settings: dict[str, Any] = {key: form[key] for key in _FIELDS if form.get(key)}
    if classes := [line.strip() for line in str(form.get("classes", "")).splitlines()]:
        settings["classes"] = [name for name in classes if name]
    return settings | {key: value for key, value in _BOXES.items() if key in form}


def _path_of(study: str) -> str:
    return f"/studies/{quote(study, safe='')}"
