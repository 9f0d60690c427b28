"""Splits a list into pages.

The cursor is the last item's sort key, so deleting items does not shift later pages.
"""

import base64
import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import int_parameter

MAX_PAGE = 100
Place = tuple[float, str]
_T = TypeVar("_T")


def page(
    request: Request,
    items: Iterable[_T],
    place: Callable[[_T], Place],
    view: Callable[[_T], object],
) -> Response:
    chosen, headers = choose(request, items, place)
    return JsonResponse(list(map(view, chosen)), headers=headers)


def choose(
    request: Request, items: Iterable[_T], place: Callable[[_T], Place]
) -> tuple[list[_T], dict[str, str] | None]:
    """Return a page's items, newest first, and the header that leads to the next."""
    if after := cursor(request):
        items = (item for item in items if place(item) < after)
    ordered = heapq.nlargest(MAX_PAGE + 1, items, key=place)
    return take(request, ordered, place)


def take(
    request: Request, ordered: Iterable[_T], place: Callable[[_T], Place]
) -> tuple[list[_T], dict[str, str] | None]:
    """Like `choose`, for items that are in order and come after the cursor."""
    limit = page_size(request)
    chosen = list(itertools.islice(ordered, limit + 1))
    more = len(chosen) > limit
    return chosen[:limit], {"X-Next-Token": encode_cursor(place(chosen[-2]))} if more else None


def page_size(request: Request) -> int:
    return int_parameter(request, "limit", MAX_PAGE, 1, MAX_PAGE)


def cursor(request: Request) -> Place | None:
    token = request.query_params.get("nextToken")
    return decode_cursor(token) if token else None


def encode_cursor(place: Place) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(place)).decode()


def decode_cursor(token: str) -> Place:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token), type=Place)
    except (ValueError, msgspec.MsgspecError):
        raise ApiError(400, "invalid nextToken") from None
