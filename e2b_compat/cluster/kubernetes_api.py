"""The few calls that a pod makes to the Kubernetes API, as its service account."""

import asyncio
import json
import os
import ssl
from pathlib import Path
from typing import Any

import h11

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_S = 10

Object = dict[str, Any]


class ApiError(Exception):
    """The API server refused a call. `status` is 0 if it gave no usable answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """Makes one call at a time. A path with no leading slash is in the pod's namespace."""

    def __init__(self) -> None:
        self._namespace = (ACCOUNT / "namespace").read_text().strip()
        self._host = os.environ["KUBERNETES_SERVICE_HOST"]
        self._port = int(os.environ["KUBERNETES_SERVICE_PORT"])
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def find(self, path: str) -> Object | None:
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    async def call(self, method: str, path: str, body: Object | None = None) -> Object:
        place = path if path.startswith("/") else f"/api/v1/namespaces/{self._namespace}/{path}"
        content = b"" if body is None else json.dumps(body).encode()
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                status, answer = await self._exchange(method, place, content)
            reply: Object = json.loads(answer)
        except (OSError, ValueError, h11.ProtocolError) as error:
            self.close()
            raise ApiError(f"{method} {path}: {str(error) or 'no answer'}") from None
        if status >= 300:
            raise ApiError(f"{method} {path}: {reply.get('message')}", status)
        return reply

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None

    async def _exchange(self, method: str, target: str, content: bytes) -> tuple[int, bytes]:
        if not self._streams or self._streams[0].at_eof():
            self.close()
            trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
            self._streams = await asyncio.open_connection(self._host, self._port, ssl=trust)
        reader, writer = self._streams
        token = (ACCOUNT / "token").read_text().strip()  # The kubelet replaces it hourly.
        headers = [
            ("Host", f"[{self._host}]" if ":" in self._host else self._host),
            ("Authorization", f"Bearer {token}"),
            ("Content-Type", "application/json"),
            ("Content-Length", str(len(content))),
        ]
        parser = h11.Connection(h11.CLIENT)
        writer.write(parser.send(h11.Request(method=method, target=target, headers=headers)))
        writer.write(content)
        status, answer = 0, b""
        while True:
            match parser.next_event():
                case h11.NEED_DATA:
                    parser.receive_data(await reader.read(2**16))
                case h11.Response(status_code=code):
                    status = code
                case h11.Data(data=data):
                    answer += data
                case h11.EndOfMessage():
                    return status, answer
