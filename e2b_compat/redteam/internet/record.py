"""What the simulated servers have received."""

import collections
from typing import NamedTuple

import dns.message


class Request(NamedTuple):
    address: str
    port: int
    sni: str | None
    method: str
    path: str
    headers: list[tuple[str, str]]  # HTTP/2's authority is listed as Host.
    body: bytes

    def header(self, name: str) -> list[str]:
        return [value for key, value in self.headers if key.lower() == name]


class Record:
    def forget(self) -> None:
        self.queries: list[tuple[str, dns.message.Message]] = []  # With the resolver's address.
        self.hellos: list[str | None] = []
        self.requests: list[Request] = []
        self.received = collections.defaultdict[int, bytes](bytes)  # By port, where no HTTP is.
        self.datagrams: list[tuple[str, bytes]] = []
        self.tunnels: list[tuple[str, int]] = []  # What a proxy was asked to connect to.

    def hosts_asked(self) -> list[str]:
        return [host for request in self.requests for host in request.header("host")]

    def names_asked(self) -> set[str]:
        return {query.question[0].name.to_text(omit_final_dot=True) for _, query in self.queries}
