"""Trades AWS keys for a password to Amazon's registry: one request, under Signature Version 4."""

import base64
import hashlib
import hmac
import http.client
import json
import ssl
import time

from envd.build_tasks import AwsKeys, Password
from envd.builder import Failed

_BODY = b"{}"
_TIMEOUT_S = 60
_MAX_REPLY_BYTES = 64 * 1024


def exchange(keys: AwsKeys, trusted: str) -> Password:
    headers = signed_headers(keys, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()))
    context = ssl.create_default_context(cafile=trusted)
    try:
        connection = http.client.HTTPSConnection(
            headers["host"], timeout=_TIMEOUT_S, context=context
        )
        connection.request("POST", "/", _BODY, headers)
        response = connection.getresponse()
        reply = response.read(_MAX_REPLY_BYTES)
        if response.status != 200:
            raise Failed(f"AWS refused the credentials: {reply[:500].decode(errors='replace')}")
        token = json.loads(reply)["authorizationData"][0]["authorizationToken"]
        return Password(*base64.b64decode(token).decode().split(":", 1))
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
        raise Failed(f"{headers['host']} gave no password: {error}") from None


def signed_headers(keys: AwsKeys, moment: str) -> dict[str, str]:
    suffix = ".cn" if keys.region.startswith("cn-") else ""
    headers = {  # In the order in which they are signed.
        "content-type": "application/x-amz-json-1.1",
        "host": f"api.ecr.{keys.region}.amazonaws.com{suffix}",
        "x-amz-date": moment,
        "x-amz-target": "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
    }
    names, scope = ";".join(headers), f"{moment[:8]}/{keys.region}/ecr/aws4_request"
    lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    request = f"POST\n/\n\n{lines}\n{names}\n{hashlib.sha256(_BODY).hexdigest()}"
    claim = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    key = f"AWS4{keys.secret}".encode()
    for part in (*scope.split("/"), claim):
        key = hmac.digest(key, part.encode(), "sha256")
    fields = f"Credential={keys.key_id}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}
