"""Inflates an RPC message, as generated Connect clients often gzip theirs."""

import zlib

from e2b_compat.envd_api.envelopes import MAX_MESSAGE_BYTES, RpcError, too_large
from e2b_compat.http.budget import SMALL_BYTES, Claim
from engine import buffers

_GZIP = 16 + zlib.MAX_WBITS


async def inflate(data: bytes, claim: Claim | None) -> bytes:
    """Return the message in `data`, once `claim` has room for it."""
    size = int.from_bytes(data[-4:], "little")  # Gzip ends with the size of its content.
    if size > MAX_MESSAGE_BYTES:
        raise too_large()
    if claim and size > max(claim.size, SMALL_BYTES):
        claim.shrink(0)  # Two messages must never wait for each other's room.
        buffers.note("request", len(data))
        await claim.take(size)
    inflater = zlib.decompressobj(_GZIP)
    try:
        message = inflater.decompress(data, size + 1)
    except zlib.error as error:
        raise RpcError("invalid_argument", f"a message is not valid gzip: {error}") from None
    if data and (not inflater.eof or inflater.unused_data):
        raise RpcError("invalid_argument", "a message is not one whole gzip member")
    return message
