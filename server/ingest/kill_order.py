"""Puts an attempt's stored kill order into the answer to a batch."""

import json

from starlette.responses import JSONResponse, Response

from rankwatch.protocol.kill_order import ORDER_LIFETIME_US
from rankwatch.server import clock
from rankwatch.server.store import WriteResult


def with_kill_order(acknowledgement: Response, result: WriteResult) -> Response:
    """Adds the order unless it has expired, as it does when no monitor renews it."""
    order = json.loads(result.kill_order or "null")
    # An expiry that is too far ahead was written before this clock was set back.
    if not order or not 0 < order["expires_us"] - clock.now_us() <= 2 * ORDER_LIFETIME_US:
        return acknowledgement
    order["expires_us"] -= result.offset_us
    return JSONResponse(json.loads(bytes(acknowledgement.body)) | {"kill_order": order})
