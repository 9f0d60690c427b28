"""Caps the memory that a process's connections hold together, by cutting off the greediest.

Backpressure bounds each connection's buffers, but not their sum. Whatever code fills a buffer calls
`note`, which charges the connection that the running task serves.
"""

import asyncio
import collections
import contextvars
import operator
from collections.abc import Callable, Hashable

# What one direction of a backed-up connection holds in its TLS, HTTP and stream buffers.
BACKLOG_BYTES = 1024 * 1024
PARSED_ITEM_BYTES = 256  # A header or a parameter, as Python objects.
_WATERMARK_BYTES = 64 * 1024
_current = contextvars.ContextVar["Account | None"]("account", default=None)


def note(kind: str, size: int) -> None:
    if account := _current.get():
        account.note(kind, size)


def forget(kind: str) -> None:
    if account := _current.get():
        account.forget(kind)


def keep_small(transport: asyncio.WriteTransport) -> None:
    """Make a transport push back early. One with TLS would first queue 768 KiB."""
    transport.set_write_buffer_limits(_WATERMARK_BYTES)
    if limit_reads := getattr(transport, "set_read_buffer_limits", None):
        limit_reads(_WATERMARK_BYTES)


def note_passing(kind: str, size: int, sink: asyncio.StreamWriter) -> None:
    """Charge a relay for the `size` bytes that it has just written to `sink`.

    If the sink lags, charge a whole backlog, since the source's buffers then fill up.
    """
    lagging = size >= _WATERMARK_BYTES or sink.transport.get_write_buffer_size()
    note(kind, BACKLOG_BYTES if lagging else 4 * size)


class Ledger:
    """Adds up the accounts of all connections, and cuts some off when they exceed the limit.

    Accounts are grouped by holder. Those with no holder are idle or anonymous, and are cut first.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._accounts = collections.defaultdict[Hashable, dict["Account", None]](dict)
        self._sizes = collections.defaultdict[Hashable, int](int)

    def add(self, account: "Account") -> None:
        self._accounts[account.holder][account] = None
        self._sizes[account.holder] += account.size
        self.total += account.size

    def remove(self, account: "Account") -> None:
        del self._accounts[account.holder][account]
        self._sizes[account.holder] -= account.size
        self.total -= account.size
        if not self._accounts[account.holder]:
            del self._accounts[account.holder], self._sizes[account.holder]

    def make_room(self) -> None:
        while self.total > self.limit:
            # New connections have no holder yet, and always keep some room.
            if self._sizes.get(None, 0) > self.limit // 8:
                next(iter(self._accounts[None])).cut_off()  # The oldest.
            else:
                holder = max(filter(None, self._sizes), key=self._sizes.__getitem__)
                max(self._accounts[holder], key=operator.attrgetter("size")).cut_off()


class Account:
    """Tracks the memory that one connection holds.

    Each kind of buffer counts at its peak size, since few buffers ever shrink.
    """

    def __init__(
        self, ledger: Ledger, size: int, drop: Callable[[], object], holder: Hashable = None
    ) -> None:
        self._ledger, self.size, self.holder = ledger, size, holder
        self._drop: Callable[[], object] | None = drop
        self._peaks: dict[str, int] = {}
        ledger.add(self)

    def make_current(self) -> None:
        _current.set(self)

    def note(self, kind: str, size: int) -> None:
        size = min(size, self._ledger.limit // 4)  # One large reply must not cut itself off.
        if (growth := size - self._peaks.get(kind, 0)) > 0:
            self._peaks[kind] = size
            self._change(self.holder, growth)
            self._ledger.make_room()

    def forget(self, *kinds: str) -> None:
        if freed := sum(self._peaks.pop(kind, 0) for kind in kinds):
            self._change(self.holder, -freed)

    def assign(self, holder: Hashable) -> None:
        self._change(holder, 0)

    def close(self) -> None:
        if self._drop:
            self._drop = None
            self._ledger.remove(self)

    def cut_off(self) -> None:
        if drop := self._drop:
            self.close()
            drop()

    def _change(self, holder: Hashable, growth: int) -> None:
        if self._drop:
            self._ledger.remove(self)
            self.holder, self.size = holder, self.size + growth
            self._ledger.add(self)
