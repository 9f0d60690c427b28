"""The two encodings of Connect's messages. Methods see only the structures of the JSON form."""

import functools
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from e2b_compat.envd_api.envelopes import RpcError
from e2b_compat.envd_api.field_limits import decoded_size
from e2b_compat.http.requests import decode_json
from engine import buffers

if TYPE_CHECKING:
    from protobuf import DescMethod

_T = TypeVar("_T")


class JsonCodec:
    unary_type, stream_type = "application/json", "application/connect+json"

    def decode(self, data: bytes, kind: type[_T]) -> _T:
        return decode_json(data, kind, strict=False)

    def encode(self, message: object) -> bytes:
        return msgspec.json.encode(message)

    def encode_items(self, key: str, items: list[object], *, first: bool) -> bytes:
        """Encode the next items of a reply of the form `{key: [...]}`."""
        return (b'{"%s":[' % key.encode() if first else b",") + self.encode(items)[1:-1]

    def end_items(self, key: str, *, empty: bool) -> bytes:
        return self.encode({key: []}) if empty else b"]}"


class ProtobufCodec:
    """Encodes the messages of the method at `path`."""

    unary_type, stream_type = "application/proto", "application/connect+proto"

    def __init__(self, path: str) -> None:
        self._path = path

    def decode(self, data: bytes, kind: type[_T]) -> _T:
        from protobuf import message_to_json_value

        schema = _methods()[self._path].input
        try:
            buffers.note("request", decoded_size(data, schema))
            value = message_to_json_value(schema.type.from_binary(data, ignore_unknown_fields=True))
            return msgspec.convert(value, kind, strict=False)
        except (ValueError, msgspec.ValidationError) as error:
            raise RpcError("invalid_argument", f"invalid request: {str(error)[:500]}") from None

    def encode(self, message: object) -> bytes:
        kind = _methods()[self._path].output.type
        try:
            # The installed SDK's messages may be older than the server's.
            parsed = kind.from_json(msgspec.json.encode(message), ignore_unknown_fields=True)
            return parsed.to_binary()
        except (ValueError, OverflowError) as error:  # A guest can report any number.
            problem = f"the sandbox's reply does not fit its message: {str(error)[:500]}"
            raise RpcError("internal", problem) from None

    def encode_items(self, key: str, items: list[object], *, first: bool) -> bytes:
        return self.encode({key: items})  # Messages in a row read as one, with their lists joined.

    def end_items(self, key: str, *, empty: bool) -> bytes:
        return b""


Codec = JsonCodec | ProtobufCodec
JSON = JsonCodec()


@functools.cache
def _methods() -> "dict[str, DescMethod]":
    """Load the SDK's generated messages, when a client first needs them.

    They are loaded by path, since an import would also load the whole SDK: 30 MiB, and a second
    in which no client is served.
    """
    methods: dict[str, DescMethod] = {}
    sdk = importlib.util.find_spec("e2b")
    assert sdk and sdk.origin
    for name in ("process", "filesystem"):
        path = Path(sdk.origin).parent / "envd" / name / f"{name}_pb.py"
        if not path.exists():
            raise RpcError("unimplemented", "protobuf needs a newer e2b package on the server")
        spec = importlib.util.spec_from_file_location(f"{name}_pb", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for service in module.desc().services:
            methods |= {f"/{service.type_name}/{each.name}": each for each in service.methods}
    return methods
