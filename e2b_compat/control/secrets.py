"""Routes for secrets. No reply ever holds a value."""

import msgspec
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.network import placeholder
from e2b_compat.control.paging import page
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.errors import ApiError
from engine import Secret

_MAX_ENTRIES, _MAX_KEY_BYTES, _MAX_VALUE_BYTES, _MAX_METADATA_BYTES = 32, 128, 1024, 8192


class SecretUpdate(msgspec.Struct, rename="camel"):
    value: str
    metadata: dict[str, str] | None = None

    def checked_metadata(self) -> dict[str, str] | None:
        sizes = [
            (len(key.encode()), len(text.encode())) for key, text in (self.metadata or {}).items()
        ]
        too_long = any(key > _MAX_KEY_BYTES or text > _MAX_VALUE_BYTES for key, text in sizes)
        if too_long or len(sizes) > _MAX_ENTRIES or sum(map(sum, sizes)) > _MAX_METADATA_BYTES:
            raise ApiError(
                400,
                f"a secret's metadata may have {_MAX_ENTRIES} entries, keys of {_MAX_KEY_BYTES} "
                f"bytes, values of {_MAX_VALUE_BYTES}, and {_MAX_METADATA_BYTES} in all",
            )
        return self.metadata


class NewSecret(SecretUpdate, kw_only=True):
    name: str
    randomized_placeholder: bool | None = None


async def create(call: Call) -> Response:
    body = call.body(NewSecret)
    secret = await call.engine.create_secret(
        call.team,
        body.name,
        body.value,
        body.checked_metadata() or {},
        random_handle=bool(body.randomized_placeholder),
    )
    return JsonResponse(_view(secret), 201)


async def update(call: Call) -> Response:
    body, name = call.body(SecretUpdate), call.path_parameter("secret")
    secret = await call.engine.update_secret(call.team, name, body.value, body.checked_metadata())
    return JsonResponse(_view(secret, with_placeholder=False))


async def describe(call: Call) -> Response:
    secret = await call.engine.secret(call.team, call.path_parameter("secret"))
    wanted = call.request.query_params.get("includePlaceholder", "").lower() != "false"
    return JsonResponse(_view(secret, with_placeholder=wanted))


async def list_secrets(call: Call) -> Response:
    secrets = await call.engine.secrets(call.team)
    return page(call.request, secrets, lambda secret: (secret.created_at, secret.id), _view)


async def delete(call: Call) -> Response:
    await call.engine.delete_secret(call.team, call.path_parameter("secret"))
    return Response(status_code=204)


def _view(secret: Secret, *, with_placeholder: bool = True) -> dict[str, object]:
    view: dict[str, object] = {
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": timestamp(secret.created_at),
        "updatedAt": timestamp(secret.updated_at),
        "randomizedPlaceholder": secret.handle != secret.name,
    }
    return {**view, "placeholder": placeholder(secret.handle)} if with_placeholder else view
