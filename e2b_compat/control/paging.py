"""Pages of a list. The cursor is the last item's place in the order, so deletions shift nothing."""

import base64
import heapq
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
    *,
    ascending: bool = False,
) -> Response:
    chosen, headers = choose(request, items, place, ascending=ascending)
    return JsonResponse(list(map(view, chosen)), headers=headers)


def choose(
    request: Request, items: Iterable[_T], place: Callable[[_T], Place], *, ascending: bool = False
) -> tuple[list[_T], dict[str, str] | None]:
    """Return a page's items, and the header that leads to the next."""
    limit = int_parameter(request, "limit", MAX_PAGE, 1, MAX_PAGE)
    if token := request.query_params.get("nextToken"):
        after = decode_cursor(token)
        items = (
            item for item in items if (place(item) > after if ascending else place(item) < after)
        )
    chosen = (heapq.nsmallest if ascending else heapq.nlargest)(limit + 1, items, key=place)
    headers = (
        {"X-Next-Token": encode_cursor(place(chosen[limit - 1]))} if len(chosen) > limit else None
    )
    return chosen[:limit], headers


def encode_cursor(place: Place) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(place)).decode()


def decode_cursor(token: str) -> Place:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token), type=Place)
    except (ValueError, msgspec.MsgspecError):
        raise ApiError(400, "invalid nextToken") from None
