"""Who may use a sandbox's envd API: the holder of its token, or of a URL signed with it."""

import base64
import hashlib
import time

from starlette.requests import Request

from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import int_parameter
from e2b_compat.services.credentials import same


def authorize(request: Request, token: str) -> None:
    presented = request.headers.get("x-access-token")
    if presented is None and request.scope["path"] == "/files":
        _check_signature(request, token)
    elif not same(presented or "", token):
        raise ApiError(401, "unauthorized: the X-Access-Token header is missing or wrong")


def _check_signature(request: Request, token: str) -> None:
    query = request.query_params
    if "signature" not in query:
        raise ApiError(401, "missing signature query parameter")
    operation, user = "read" if request.method == "GET" else "write", query.get("username", "")
    fields = [query.get("path", ""), operation, user, token]
    expires = "signature_expiration" in query
    if expires:
        fields.append(query["signature_expiration"])
    digest = hashlib.sha256(":".join(fields).encode()).digest()
    # A colon in the user would let one signature be read as another's.
    if ":" in user or not same(
        query["signature"], "v1_" + base64.b64encode(digest).decode().rstrip("=")
    ):
        raise ApiError(401, "invalid signature")
    if expires and int_parameter(request, "signature_expiration", 0) < int(time.time()):
        raise ApiError(401, "signature is already expired")
