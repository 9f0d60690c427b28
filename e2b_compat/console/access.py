"""Signing in and out, and who a request's cookie stands for."""

import contextlib
import re
import time

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from e2b_compat.console.throttle import Throttle
from e2b_compat.control.app import require_usable
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import decode_json, read_body
from e2b_compat.services.bundle import Services
from e2b_compat.services.credentials import Key
from e2b_compat.services.sign_ins import LIFETIME_S, SignIns
from engine import OPERATOR

COOKIE = "__Host-console"
# Not Starlette's parser, which strips characters from a name that browsers keep. A guest's page
# could then set a cookie that the browser takes for an ordinary one, and the server for this one.
_TOKEN = re.compile(rf"(?:^|; ){COOKIE}=([A-Za-z0-9_-]+)(?:;|\Z)")
_MAX_BODY_BYTES = 4096


class Proof(msgspec.Struct, forbid_unknown_fields=True):
    key: str = ""
    link: str = ""


def cookie_token(header: str) -> str:
    return found[1] if (found := _TOKEN.search(header)) else ""


class Access:
    def __init__(self, services: Services) -> None:
        self._services, self._throttle = services, Throttle()

    async def key(self, request: Request) -> Key:
        """Return the key that signed in, as it is now. The operator's has no team."""
        token = _token(request)
        await self._services.refresh()
        key_id = token and await self._sign_ins.key_id(token)
        if key_id == OPERATOR:
            return Key(OPERATOR, "")
        if not key_id or not (key := self._services.credentials.with_id(key_id)):
            raise ApiError(401, "you are not signed in, or your sign-in has ended")
        return require_usable(self._services, key)

    async def answer(self, request: Request) -> Response:
        match request.method:
            case "GET":
                return JsonResponse(await self._describe(request))
            case "POST":
                return await self._sign_in(request)
            case "DELETE":
                await self._end(request)
                return _setting_cookie("", 0)
        raise ApiError(405, "a session can be read, begun and ended")

    async def _describe(self, request: Request) -> dict[str, object]:
        with contextlib.suppress(ApiError):
            key, services = await self.key(request), self._services
            return {
                "signedIn": True,
                "operator": key.id == OPERATOR,
                "teams": [key.team] if key.team else sorted(services.teams.limits),
                "domain": services.domain,
                "historyDays": services.history.days,
                "historyCommands": services.history.commands,
                "now": time.time(),
            }
        return {"signedIn": False}

    async def _sign_in(self, request: Request) -> Response:
        proof = decode_json(await read_body(request, _MAX_BODY_BYTES), Proof)
        with self._throttle.attempt(request.client.host if request.client else ""):
            token = await (self._with_link(proof.link) if proof.link else self._with_key(proof.key))
        await self._end(request)
        return _setting_cookie(token, LIFETIME_S)

    async def _with_link(self, link: str) -> str:
        if (token := await self._sign_ins.use_link(link)) is None:
            raise ApiError(401, "this link is used or too old; `e2b-compat console` prints another")
        return token

    async def _with_key(self, typed: str) -> str:
        credentials, given = self._services.credentials, typed.strip()
        await self._services.refresh()
        key = credentials.find(given)
        # The operator's key for one team would otherwise sign in for all teams.
        key = require_usable(self._services, key if key and key.id != OPERATOR else None)
        credentials.note_use(given)
        return await self._sign_ins.begin(key.id)

    async def _end(self, request: Request) -> None:
        if token := _token(request):
            await self._sign_ins.end(token)

    @property
    def _sign_ins(self) -> SignIns:
        assert self._services.sign_ins, "the program that serves these routes has no console"
        return self._services.sign_ins


def _token(request: Request) -> str:
    return cookie_token(request.headers.get("cookie", ""))


def _setting_cookie(token: str, lifetime_s: int) -> Response:
    response = Response(status_code=204)
    response.set_cookie(COOKIE, token, lifetime_s, secure=True, httponly=True, samesite="strict")
    return response
