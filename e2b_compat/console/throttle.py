"""Limits how often one address may fail to sign in."""

import collections
import contextlib
import ipaddress
import math
import time
from collections.abc import Iterator

from e2b_compat.http.errors import ApiError

MAX_FAILURES, WINDOW_S = 10, 60
_MAX_ADDRESSES = 10_000


class Throttle:
    def __init__(self) -> None:
        # The times of each address's last failures, with the longest-silent address first.
        self._failures = collections.OrderedDict[str, collections.deque[float]]()

    @contextlib.contextmanager
    def attempt(self, address: str) -> Iterator[None]:
        """Count the block as a failure until it has succeeded, so that no race gets more tries."""
        now, source = time.monotonic(), _source(address)
        failures = self._failures.setdefault(source, collections.deque(maxlen=MAX_FAILURES))
        self._failures.move_to_end(source)
        if len(self._failures) > _MAX_ADDRESSES:
            self._failures.popitem(last=False)
        if len(failures) == MAX_FAILURES and (wait_s := failures[0] + WINDOW_S - now) > 0:
            raise ApiError(429, f"too many failed sign-ins; try again in {math.ceil(wait_s)} s")
        failures.append(now)
        yield
        with contextlib.suppress(ValueError):
            failures.remove(now)


def _source(address: str) -> str:
    """One IPv6 client has a whole /64."""
    if ":" not in address:
        return address
    mapped = ipaddress.IPv6Address(address).ipv4_mapped
    return str(mapped or ipaddress.IPv6Network((address.partition("%")[0], 64), strict=False))
