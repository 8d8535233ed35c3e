"""The pages for a folder of runs, on which one can only read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response

from fedprompt import api
from fedprompt.console.pages import Pages, attachment, stored_page

# What a run offers, with the text of its link.
FILES = {
    "report.html": "Report",
    "model-card.html": "Model card",
    "model.safetensors": "Download the model",
}


def runs_app(folder: Path) -> FastAPI:
    api.list_runs(folder)
    pages = Pages("Runs", folder.resolve().name, {"/": "Overview"})
    app = pages.new_app()

    @app.get("/")
    def overview() -> Response:
        runs = {name: _describe(path) for name, path in api.list_runs(folder).items()}
        return pages.show("runs.html", runs=runs, files=FILES)

    @app.get("/runs/{name:path}/{file}")
    def download(name: str, file: str) -> Response:
        def read() -> bytes:
            if not (run := api.list_runs(folder).get(name)) or not (run / file).is_file():
                raise api.InputError(f"There is no {file} of the run {name}.")
            return (run / file).read_bytes()

        return send_file(file, read)

    return app


def send_file(file: str, read: Callable[[], bytes]) -> Response:
    if file not in FILES:
        raise api.InputError(f"The console does not offer {file}.")
    return stored_page(read()) if file.endswith(".html") else attachment(read(), file)


def _describe(path: Path) -> dict[str, Any]:
    """One damaged run must not hide the others."""
    try:
        run = api.load_run(path)
        files = [file for file in FILES if (path / file).is_file()]
        done = run.rounds_completed if files else 0
        return {"study": run.study, "done": done, "summary": run.summary, "files": files}
    except api.InputError as error:
        return {"problem": str(error)}
