"""One authenticated request to the control plane."""

import re
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote

import msgspec
from starlette.requests import Request

from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import decode_json
from e2b_compat.services.bundle import Services, in_this_process
from e2b_compat.services.gaps import Kind
from engine import EngineApi, Sandbox, Template

MAX_BODY_BYTES = 1024 * 1024
_Body = TypeVar("_Body", bound=msgspec.Struct)


@dataclass(frozen=True)
class Call:
    services: Services
    request: Request
    team: str
    route: str
    raw_body: bytes
    by: str = ""  # The id of the caller's key, or `OPERATOR`.

    def body(self, kind: type[_Body]) -> _Body:
        fields = decode_json(self.raw_body, dict[str, msgspec.Raw])
        for name in fields.keys() - kind.__struct_encode_fields__:
            self.note_gap("unknown field", f"{name[:100]} in {self.request.method} {self.route}")
        try:
            return decode_json(self.raw_body, kind)
        except ApiError as error:
            if nested := re.search(r"unknown field `(.*)` - at `\$\.(.*)`", str(error)):
                self.note_gap("unknown field", f"{nested[2]}.{nested[1]}")
            raise

    def note_gap(self, kind: Kind, what: str) -> None:
        self.services.gaps.note(self.team, kind, what, self.request.headers)

    def path_parameter(self, name: str) -> str:
        return unquote(self.request.path_params[name])

    @property
    def engine(self) -> EngineApi:
        return self.services.engine

    @property
    def sandbox_id(self) -> str:
        return self.path_parameter("sandbox").partition("-")[0]

    async def load_template(self) -> Template:
        return await self.engine.template(self.team, self.path_parameter("template"))

    def template(self) -> Template:
        return in_this_process(self.engine).catalog.get(self.team, self.path_parameter("template"))

    def sandbox(self) -> Sandbox:
        return in_this_process(self.engine).sandboxes.get(self.team, self.sandbox_id)
