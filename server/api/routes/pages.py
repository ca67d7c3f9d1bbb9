"""Serves the dashboard and the API docs. Their files come from installed packages, not a CDN."""

import base64
import hashlib
import html
import os
import re
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from rankwatch import frontend

_FOLDER = Path(frontend.__file__).parent
# Browsers ask again each time, so that an upgrade never mixes old modules with new.
_HEADERS = {"Cache-Control": "no-cache"}
_DOCS_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:"
_PLOTLY_CHUNK_BYTES = 8 << 20  # all of it, since in a busy server each chunk waits for the GIL
_PAGES = ("hosts", "usage")
_IMPORT = re.compile(r'from "(\.[^"]+\.js)";$', re.MULTILINE)


class _Files(StaticFiles):
    """Serves /static: the dashboard's own files, and Plotly from its package."""

    def __init__(self, modules: list[Path]) -> None:
        super().__init__(directory=_FOLDER)
        self._plotly = StaticFiles(directory=str(files("plotly") / "package_data"))
        # A page loads some 70 small files. Passing each to a thread costs more than reading it.
        self._small = {
            path.relative_to(_FOLDER).as_posix(): path
            for path in (*modules, *_FOLDER.rglob("*.css"))
        }

    async def get_response(self, path: str, scope: Scope) -> Response:
        if path == "plotly.min.js":
            response = await self._plotly.get_response(path, scope)
            if isinstance(response, FileResponse):
                response.chunk_size = _PLOTLY_CHUNK_BYTES
        elif scope["method"] != "GET" or (file := self._small.get(path)) is None:
            response = await super().get_response(path, scope)
        elif isinstance(response := self.file_response(file, file.stat(), scope), FileResponse):
            headers = {"ETag": response.headers["etag"]}
            response = Response(file.read_bytes(), headers=headers, media_type=response.media_type)
        response.headers.update(_HEADERS)
        return response


def _modules_of(name: str) -> list[Path]:
    """A module, and all that it imports."""
    modules = [_FOLDER / name]
    for module in modules:
        for target in _IMPORT.findall(module.read_text("utf-8")):
            if (path := Path(os.path.normpath(module.parent / target))) not in modules:
                modules.append(path)
    return modules


class _Index:
    """Serves index.html with a <base>, since its addresses are relative to the server's root."""

    def __init__(self, modules: list[Path]) -> None:
        # Named up front, modules load side by side, and not one import after another.
        names = sorted(path.relative_to(_FOLDER).as_posix() for path in modules)
        links = "".join(f'<link rel="modulepreload" href="static/{name}" />' for name in names)
        self._text = (_FOLDER / "index.html").read_text("utf-8").replace("<!-- modules -->", links)
        (script,) = re.findall(r"<script>(.*?)</script>", self._text, re.DOTALL)
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        self._policy = (
            f"default-src 'self'; script-src 'self' 'sha256-{digest}'; "
            "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "  # as Plotly draws
            "base-uri 'self'; form-action 'self'; object-src 'none'"
        )

    async def serve(self, request: Request) -> Response:
        text = self._text
        if (job := request.path_params.get("job")) is not None:
            below = request.scope.get("raw_path", b"").rpartition(b"/jobs/")[2]
            root = "../" * (below.count(b"/") + 1)
            base = f'<base href="{root}" data-page="jobs/{html.escape(job)}" />'
            text = text.replace('<base href="./" data-page="" />', base)
        elif (page := request.scope["path"].removeprefix("/")) in _PAGES:
            text = text.replace('data-page=""', f'data-page="{page}"')
        return HTMLResponse(text, headers=_HEADERS | {"Content-Security-Policy": self._policy})


def add_pages(api: FastAPI) -> None:
    modules = _modules_of("app.js")
    index = _Index(modules)

    async def docs(request: Request) -> Response:
        headers = _HEADERS | {"Content-Security-Policy": _DOCS_POLICY}
        return FileResponse(_FOLDER / "docs/index.html", headers=headers)

    api.add_route("/docs", docs, include_in_schema=False)
    for page in ("", *_PAGES):
        api.add_route(f"/{page}", index.serve, include_in_schema=False)
    api.add_route("/jobs/{job:path}", index.serve, include_in_schema=False)
    api.mount("/static", GZipMiddleware(_Files(modules), minimum_size=100_000, compresslevel=3))
