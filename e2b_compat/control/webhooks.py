"""Routes for webhooks and their deliveries. No reply ever holds a secret."""

import itertools
import json
import math
import time
import uuid
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.paging import MAX_PAGE
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import flag_parameter, int_parameter, list_parameter, time_parameter
from e2b_compat.services.event_views import event_kinds, event_type
from e2b_compat.services.teams import team_id
from e2b_compat.services.webhooks.service import Webhooks
from e2b_compat.services.webhooks.store import Attempt, AttemptQuery, Bucket, Webhook
from engine import parse_url

_Name = Annotated[str, Meta(min_length=1, max_length=256)]
_Secret = Annotated[str, Meta(min_length=1, max_length=1024)]
_Events = Annotated[list[str], Meta(min_length=1)]
_OUTCOMES = {"success": True, "failed": False}
_DAY_S = 86400


class NewWebhook(msgspec.Struct, rename="camel"):
    name: _Name
    url: str
    events: _Events
    signature_secret: _Secret
    enabled: bool = True


class WebhookUpdate(msgspec.Struct, rename="camel"):
    name: _Name | None = None
    url: str | None = None
    events: _Events | None = None
    signature_secret: _Secret | None = None
    enabled: bool | None = None


async def create(call: Call) -> Response:
    body, webhooks = call.body(NewWebhook), _webhooks(call)
    if not call.services.history.days:
        raise ApiError(400, "this server keeps no history, and so has no events to deliver")
    parse_url(body.url)
    webhook = Webhook(
        id=str(uuid.uuid4()),
        team=call.team,
        name=body.name,
        url=body.url,
        kinds=event_kinds(body.events),
        enabled=body.enabled,
        created_at=time.time(),
        sealed_secret=webhooks.store.seal(body.signature_secret),
    )
    await webhooks.add(webhook)
    return JsonResponse(_view(webhook), 201)


async def list_webhooks(call: Call) -> Response:
    return JsonResponse(list(map(_view, _webhooks(call).of_team(call.team))))


async def describe(call: Call) -> Response:
    return JsonResponse(_view(_named(call)))


async def update(call: Call) -> Response:
    body, webhooks = call.body(WebhookUpdate), _webhooks(call)
    if body.url is not None:
        parse_url(body.url)
    given = {
        "name": body.name,
        "url": body.url,
        "kinds": body.events and event_kinds(body.events),
        "enabled": body.enabled,
        "sealed_secret": body.signature_secret and webhooks.store.seal(body.signature_secret),
    }
    changes = {name: value for name, value in given.items() if value is not None}
    changed = await webhooks.update(call.team, _named(call).id, lambda old: replace(old, **changes))
    return JsonResponse(_view(changed))


async def delete(call: Call) -> Response:
    await _webhooks(call).delete(call.team, call.path_parameter("webhook"))
    return Response()


async def deliveries(call: Call) -> Response:
    webhook, request = _named(call), call.request
    statuses = list_parameter(request, "deliveryStatus") or _OUTCOMES.keys()
    if not statuses <= _OUTCOMES.keys():
        raise ApiError(400, "deliveryStatus must be success, failed or both")
    query = AttemptQuery(
        start=time_parameter(request, "start", 0),
        end=time_parameter(request, "end", math.inf),
        kinds=event_kinds(list_parameter(request, "eventType")),
        outcomes=[_OUTCOMES[each] for each in statuses],
        ascending=flag_parameter(request, "orderAsc"),
        after_event=int_parameter(request, "cursor", 0) or None,
    )
    limit = int_parameter(request, "limit", 25, 1, MAX_PAGE)
    attempts = await _webhooks(call).store.attempts(webhook.id, query, limit + 1)
    groups = [list(some) for _, some in itertools.groupby(attempts, lambda each: each.event_number)]
    data = [
        _event_of(group[0]) | {"attempts": [_attempt_view(webhook, each) for each in group]}
        for group in groups[:limit]
    ]
    following = str(groups[limit - 1][0].event_number) if len(groups) > limit else None
    return JsonResponse({"data": data, "nextCursor": following})


async def stats(call: Call) -> Response:
    webhook, end = _named(call), time_parameter(call.request, "end", time.time())
    start = time_parameter(call.request, "start", end - _DAY_S)
    if start > end:
        raise ApiError(400, "start must not be after end")
    step_s = 60 if end - start <= _DAY_S / 4 else 3600
    buckets = await _webhooks(call).store.buckets(webhook.id, start, end, step_s)
    views = [{"timestamp": timestamp(each.time)} | _stats_view([each]) for each in buckets]
    return JsonResponse({"buckets": views} | _stats_view(buckets))


def _webhooks(call: Call) -> Webhooks:
    assert call.services.webhooks, "the program that serves these routes has no webhooks"
    return call.services.webhooks


def _named(call: Call) -> Webhook:
    return _webhooks(call).get(call.team, call.path_parameter("webhook"))


def _view(webhook: Webhook) -> dict[str, object]:
    return {
        "id": webhook.id,
        "teamId": team_id(webhook.team),
        "name": webhook.name,
        "createdAt": timestamp(webhook.created_at),
        "url": webhook.url,
        "enabled": webhook.enabled,
        "events": list(map(event_type, webhook.kinds)),
    }


def _event_of(attempt: Attempt) -> dict[str, object]:
    return {
        "eventId": attempt.event_id,
        "eventType": event_type(attempt.kind),
        "sandboxId": attempt.sandbox_id,
    }


def _attempt_view(webhook: Webhook, attempt: Attempt) -> dict[str, object]:
    answered = attempt.status is not None
    return _event_of(attempt) | {
        "id": attempt.id,
        "teamId": team_id(webhook.team),
        "webhookId": webhook.id,
        "status": "failed" if attempt.error_class else "success",
        "durationMs": attempt.duration_ms,
        "requestBody": attempt.request_body,
        "requestHeaders": json.dumps(attempt.request_headers),
        "requestUrl": attempt.url,
        "responseBody": attempt.response_body if answered else None,
        "responseHeaders": json.dumps(attempt.response_headers) if answered else None,
        "responseHttpStatusCode": attempt.status,
        "errorClass": attempt.error_class,
        "errorMessage": attempt.error or None,
        "timestamp": timestamp(attempt.time),
    }


def _stats_view(buckets: Sequence[Bucket]) -> dict[str, object]:
    total = sum(each.total for each in buckets)
    durations = {
        "minimum": min((each.least_ms for each in buckets), default=0),
        "average": sum(each.summed_ms for each in buckets) / (total or 1),
        "maximum": max((each.most_ms for each in buckets), default=0),
    }
    return {"total": total, "failed": sum(each.failed for each in buckets), "durationMs": durations}
