"""A hospital's pages: what the site is doing, its data, its decisions, and what has left."""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import FastAPI, Response

from fedprompt import api
from fedprompt.client.gate.audit import NoAuditLogError
from fedprompt.console.pages import Form, Job, Pages, go_to

_MENU = {"/": "Overview", "/data": "Data", "/record": "What has left"}
_DECISIONS = {"approve": api.approve, "decline": api.decline}


def site_app(state: Path) -> FastAPI:
    pages = Pages("Hospital", api.site_status(state)["site"], _MENU)
    app = pages.new_app()
    check: Job[tuple[api.DataReport, bytes | None]] = Job()

    @app.get("/")
    def overview() -> Response:
        return pages.show(
            "site/overview.html",
            status=api.site_status(state),
            proposals=api.proposals(state)[::-1],
            scores=api.site_scores(state),
        )

    def show_study(code: str, problem: str | None = None, by: str = "") -> Response:
        found = _find(state, code)
        values = {"proposal": found, "shown": _digest(found), "problem": problem, "by": by}
        return pages.show("site/study.html", 400 if problem else 200, **values)

    @app.get("/studies/{code}")
    def study(code: str) -> Response:
        return show_study(code)

    @app.post("/studies/{code}")
    def decide(code: str, form: Form) -> Response:
        decision, by = str(form.get("decision")), str(form.get("by", ""))
        try:
            if decision not in _DECISIONS:
                raise api.InputError("Choose to approve or to decline.")
            if decision == "approve" and form.get("shown") != _digest(_find(state, code)):
                raise api.InputError("Its warnings have changed. Read them, and decide again.")
            _DECISIONS[decision](state, code, by=by)
        except api.InputError as error:
            return show_study(code, str(error), by)
        return go_to("/")

    @app.get("/data")
    def data() -> Response:
        if check.result is None and check.problem is None:
            check.start(lambda: _check_with_sheet(state))
        is_running = check.is_running
        report, sheet = check.result or (None, None)
        values = {"report": report, "has_sheet": bool(sheet), "problem": check.problem}
        return pages.show("site/data.html", is_live=is_running, **values)

    @app.post("/data")
    def check_again() -> Response:
        check.start(lambda: _check_with_sheet(state))
        return go_to("/data")

    @app.get("/data/sheet.jpg")
    def contact_sheet() -> Response:
        if not (check.result and check.result[1]):
            raise api.InputError("The data has not been checked yet.")
        return Response(check.result[1], media_type="image/jpeg")

    @app.get("/record")
    def record() -> Response:
        try:
            return pages.show("site/record.html", audit=api.audit(state), problem=None)
        except NoAuditLogError:
            return pages.show("site/record.html", audit=None, problem=None)
        except (api.InputError, api.RunError) as error:
            return pages.show("site/record.html", audit=None, problem=str(error))

    return app


def _find(state: Path, code: str) -> api.Proposal:
    for each in api.proposals(state):
        if each.code == code:
            return each
    raise api.InputError("This study is not here any more. If it was changed, it is listed anew.")


def _digest(proposal: api.Proposal) -> str:
    """Of its warnings, since an approval holds only for those that were read."""
    return hashlib.sha256(repr(proposal.warnings).encode()).hexdigest()


def _check_with_sheet(state: Path) -> tuple[api.DataReport, bytes | None]:
    # The sheet shows patients, so it is written nowhere but in the protected state folder.
    with TemporaryDirectory(dir=state, prefix=".sheet-") as folder:
        sheet = Path(folder, "sheet.jpg")
        report = api.check_site(state, sheet=sheet)
        return report, sheet.read_bytes() if sheet.exists() else None
