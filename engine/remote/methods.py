"""Reads the wire format of an interface from the annotations of its methods."""

import collections.abc
import functools
import inspect
import socket
import typing
from typing import Any, NamedTuple

import msgspec


class Method(NamedTuple):
    parameters: list[str]
    arguments: msgspec.msgpack.Decoder[Any]  # Checks them all, apart from `content`.
    result: msgspec.msgpack.Decoder[Any] | None  # None if the result is a socket.
    yields: bool
    content: str | None  # The parameter that is a stream of bytes, if there is one.


@functools.cache
def methods_of(interface: type) -> dict[str, Method]:
    functions = inspect.getmembers(interface, inspect.isfunction)
    return {name: _describe(each) for name, each in functions if not name.startswith("_")}


def _describe(function: Any) -> Method:
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = list(inspect.signature(function).parameters.values())[1:]
    fields: list[Any] = []
    content = None
    for each in parameters:
        if typing.get_origin(hints[each.name]) is collections.abc.AsyncIterable:
            content = each.name
        else:
            default = msgspec.NODEFAULT if each.default is each.empty else each.default
            fields.append((each.name, hints[each.name], default))
    arguments = msgspec.defstruct(function.__name__, fields, forbid_unknown_fields=True)
    result = hints["return"]
    if yields := typing.get_origin(result) is collections.abc.AsyncGenerator:
        result = typing.get_args(result)[0]
    return Method(
        [each.name for each in parameters],
        msgspec.msgpack.Decoder(arguments),
        None if result is socket.socket else msgspec.msgpack.Decoder(result),
        yields,
        content,
    )
