"""What all the console's pages share: their frame, their forms, and how they fail."""

import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar
from urllib.parse import parse_qsl

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse
from jinja2 import ChoiceLoader, FileSystemLoader
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException

from fedprompt.api import InputError, RunError
from fedprompt.common.errors import first_line
from fedprompt.server.report import formatting
from fedprompt.server.report.page import TEMPLATES

_HERE = Path(__file__).parent
_TEMPLATES = TEMPLATES.overlay(
    loader=ChoiceLoader([FileSystemLoader(_HERE / "templates"), *filter(None, [TEMPLATES.loader])])
)
# A report comes from another machine, so it is shown as if it were another site's page.
_SANDBOX = "sandbox allow-downloads; default-src 'none'; img-src data:; style-src 'unsafe-inline'"

Result = TypeVar("Result")


async def _read_form(request: Request) -> FormData:
    text = (await request.body()).decode(errors="replace")
    return FormData([(name, value.strip()) for name, value in parse_qsl(text)])


Form = Annotated[FormData, Depends(_read_form)]


@dataclass(frozen=True)
class Pages:
    kind: str
    owner: str
    # The menu: each page's title, by its path.
    menu: Mapping[str, str]

    def show(self, template: str, code: int = 200, /, **values: Any) -> HTMLResponse:
        page = _TEMPLATES.get_template(template).render(
            values, console=self, reason=formatting.reason
        )
        return HTMLResponse(page.encode(errors="backslashreplace"), code)

    def new_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.get("/live.js")
        def script() -> Response:
            return FileResponse(_HERE / "static/live.js", media_type="text/javascript")

        def failed(request: Request, error: Exception) -> Response:
            if isinstance(error, HTTPException):
                status, problem = error.status_code, "There is no such page."
            elif isinstance(error, InputError | RunError):
                status, problem = 400 if isinstance(error, InputError) else 503, str(error)
            else:
                traceback.print_exc()
                status, problem = 500, f"{first_line(error)}."
            is_retried = request.method == "GET" and status == 503
            return self.show("failed.html", status, problem=problem, is_live=is_retried)

        @app.middleware("http")
        async def catch(
            request: Request, answer: Callable[[Request], Awaitable[Response]]
        ) -> Response:
            """A handler for all exceptions would answer outside of the guard."""
            try:
                return await answer(request)
            except Exception as error:
                return failed(request, error)

        app.add_exception_handler(HTTPException, failed)
        return app


def go_to(path: str) -> Response:
    """The answer to a form, so that reloading the page does not send it again."""
    return RedirectResponse(path, 303)


def stored_page(content: bytes) -> Response:
    return HTMLResponse(content, headers={"Content-Security-Policy": _SANDBOX})


def attachment(content: bytes, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")


@dataclass
class Job(Generic[Result]):
    """Work that takes longer than a page should, with the outcome of its last run."""

    result: Result | None = None
    problem: str | None = None
    _busy: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_running(self) -> bool:
        return self._busy.locked()

    def start(self, work: Callable[[], Result]) -> None:
        """Does nothing while the last run goes on."""
        if self._busy.acquire(blocking=False):
            threading.Thread(target=self._run, args=[work], daemon=True).start()

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self.result, self.problem = work(), None
        except (InputError, RunError) as error:
            self.result, self.problem = None, str(error)
        except Exception as error:
            traceback.print_exc()
            self.result, self.problem = None, f"{first_line(error)}."
        finally:
            self._busy.release()
