"""Puts an attempt's verdict into the answer to a batch, since a `report` token cannot read it."""

import json
from functools import lru_cache

from starlette.responses import JSONResponse, Response

from rankwatch.protocol.names import storable

_MAX_CHARS = 600


@lru_cache(maxsize=1024)
def with_verdict(acknowledgement: Response, verdict: str) -> Response:
    line = storable(verdict, _MAX_CHARS)
    return JSONResponse(json.loads(bytes(acknowledgement.body)) | {"verdict": line})
