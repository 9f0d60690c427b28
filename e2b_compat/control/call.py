"""One authenticated request to the control plane."""

import logging
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote

import msgspec
from starlette.requests import Request

from e2b_compat.http.requests import decode_json
from e2b_compat.services import Services
from engine import Sandbox, Template

MAX_BODY_BYTES = 1024 * 1024
_MAX_NOTED = 1000
_Body = TypeVar("_Body", bound=msgspec.Struct)
_noted: set[tuple[str, str]] = set()
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    services: Services
    request: Request
    team: str
    raw_body: bytes

    def body(self, kind: type[_Body]) -> _Body:
        body = decode_json(self.raw_body, kind)
        fields = decode_json(self.raw_body, dict[str, msgspec.Raw])
        for name in fields.keys() - kind.__struct_encode_fields__:
            if (kind.__name__, name[:100]) not in _noted and len(_noted) < _MAX_NOTED:
                _noted.add((kind.__name__, name[:100]))
                _log.warning("Ignoring the unknown field %r of %s", name[:100], kind.__name__)
        return body

    def path_parameter(self, name: str) -> str:
        return unquote(self.request.path_params[name])

    def template(self) -> Template:
        return self.services.engine.catalog.get(self.team, self.path_parameter("template"))

    def sandbox(self) -> Sandbox:
        sandbox_id = self.path_parameter("sandbox").partition("-")[0]
        return self.services.engine.sandboxes.get(self.team, sandbox_id)
