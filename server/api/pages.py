"""The dashboard's files. They come from installed packages, never from the network."""

from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from rankwatch import frontend


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        # Browsers ask again each time, so that an upgrade never mixes old modules with new.
        response.headers["Cache-Control"] = "no-cache"
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response


def add_pages(api: FastAPI) -> None:
    dashboard = _Files(directory=Path(frontend.__file__).parent)
    plotly = _Files(directory=str(files("plotly") / "package_data"))

    async def index(request: Request) -> Response:
        return await dashboard.get_response("index.html", request.scope)

    async def plotly_script(request: Request) -> Response:
        return await plotly.get_response("plotly.min.js", request.scope)

    api.add_route("/", index, include_in_schema=False)
    api.add_route("/jobs/{job:path}", index, include_in_schema=False)
    api.add_route("/static/plotly.min.js", plotly_script, include_in_schema=False)
    api.mount("/static", dashboard)
