"""What the server and its gateway say to each other. Both are always of the same release."""

import asyncio
from typing import Literal, TypeVar

import msgspec

from engine.config import UpstreamProxy
from engine.records import Egress

_MAX_BYTES = 32 * 1024 * 1024
_T = TypeVar("_T")


class Site(msgspec.Struct, frozen=True, tag=True):
    """The host's and the operator's settings, which apply to every sandbox."""

    resolvers: list[str] = []
    blocked: list[str] = []
    exceptions: list[tuple[str, int | None]] = []
    mirrors: dict[str, list[str]] = {}  # Resolved by the server, which opens the filter for them.
    passthrough: list[str] = []
    closed: list[tuple[str, int]] = []  # A cluster's and the proxy's ports, which nothing opens.
    proxy: UpstreamProxy | None = None
    proxy_addresses: list[str] = []  # Resolved by the server, as mirrors are.
    former_proxy_addresses: list[str] = []  # Tunnels to them may still be open.
    hosts_file_names: list[str] = []  # Read only if the proxy resolves names.


class Plan(msgspec.Struct, frozen=True):
    """All that the gateway knows of one sandbox."""

    egress: Egress
    secrets: dict[str, bytes]
    authority: bytes  # The certificate and key that its guest trusts.

    def __repr__(self) -> str:
        return "Plan(...)"


class Attach(msgspec.Struct, tag=True):
    """Adds a sandbox, whose TCP and UDP sockets are waiting on the descriptor channel."""

    key: str
    plan: Plan


class Update(msgspec.Struct, tag=True):
    key: str
    plan: Plan


class Detach(msgspec.Struct, tag=True):
    key: str


class Applied(msgspec.Struct, tag=True):
    """The gateway's answer to each command, sent in order once the command has taken effect."""


class Decision(msgspec.Struct, frozen=True):
    time: float
    kind: Literal["dns", "connection", "request", "dropped"]
    allowed: bool
    reason: str
    name: str | None = None
    address: str | None = None
    port: int | None = None
    detail: str = ""


class Audit(msgspec.Struct, tag=True):
    key: str
    decision: Decision


class Post(msgspec.Struct, tag=True):
    """Asks for one HTTP request. It gets no `Applied`, but a `Posted` whenever it has ended."""

    number: int
    url: str
    headers: dict[str, str]
    body: bytes
    only_vet: bool = False  # Send nothing, and only say whether the URL's host may be dialled.


class PostResult(msgspec.Struct, frozen=True):
    """The start of a reply, or why there is none."""

    status: int | None = None
    headers: dict[str, str] = {}
    body: bytes = b""
    failure: Literal["dns", "refused", "timeout", "transport"] | None = None
    message: str = ""


class Posted(msgspec.Struct, tag=True):
    number: int
    result: PostResult


POST_TIMEOUT_S = 15
Command = Site | Attach | Update | Detach | Post
Report = Applied | Audit | Posted
COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
REPORTS: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)


def encode(message: Command | Report) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return len(payload).to_bytes(4) + payload


async def receive(
    reader: asyncio.StreamReader, decoder: msgspec.msgpack.Decoder[_T], limit: int = _MAX_BYTES
) -> _T:
    """Read one message. Raise EOFError if the peer has gone, or has sent an invalid message."""
    try:
        length = int.from_bytes(await reader.readexactly(4))
        if length > limit:
            raise EOFError("an oversized message")
        return decoder.decode(await reader.readexactly(length))
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise EOFError(type(error).__name__) from None
