"""A client of skopeo's image proxy, which keeps an image open from its manifest to its layers.

Requests and replies are JSON packets. Content comes through a pipe that is sent with the reply.
"""

import contextlib
import functools
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from envd.builder.description import Description, Layer

_MAX_REPLY_BYTES = 256 * 1024
_CHUNK_BYTES = 1024 * 1024


class ProxyError(Exception):
    """The proxy has failed. The message is in skopeo's words."""


class ImageProxy(contextlib.ExitStack):
    def __init__(self, skopeo: list[str], variables: Mapping[str, str], timeout_s: float) -> None:
        """Start the proxy. `timeout_s` applies to each request until the download begins."""
        super().__init__()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.enter_context(self._socket).settimeout(timeout_s)
        self._log = self.enter_context(os.fdopen(os.memfd_create("skopeo"), "rb"))
        with theirs:
            command = [*skopeo, "experimental-image-proxy", "--sockfd=0"]
            self._process = self.enter_context(
                subprocess.Popen(
                    command,
                    env=variables,
                    stdin=theirs.fileno(),
                    stdout=self._log,
                    stderr=self._log,
                )
            )
        self.callback(self._process.kill)
        self._handle = 0

    def open(self, name: str) -> Description | None:
        """Open an image and describe it.

        Return None for Docker's schema 1, which the proxy does not serve.
        """
        self._call("Initialize")
        self._handle = self._call("OpenImage", name)[0]["value"]
        try:
            digest, manifest = self._document("GetManifest")
        except ProxyError as error:
            if "manifest MIME type" in str(error):
                return None
            raise
        _, config = self._document("GetFullConfig")
        # skopeo has checked the types, but passes on a manifest with fields missing.
        layers = [
            Layer(each.get("digest") or "", each.get("size") or 0)
            for each in manifest.get("layers") or []
            if each
        ]
        variables = config["config"].get("Env")
        return Description(digest, config["architecture"], config["os"], layers, variables)

    def download(self, layers: Sequence[Layer], directory: str) -> None:
        """Download the layers in parallel. skopeo verifies each layer's digest and size."""
        self._socket.settimeout(None)
        with contextlib.ExitStack() as transfers:
            for layer in layers:
                save = functools.partial(_save, layer, directory)
                request = ("GetBlob", self._handle, layer.digest, max(0, layer.size))
                transfers.enter_context(self._transfer(save, *request))

    def _document(self, method: str) -> tuple[Any, Any]:
        content = bytearray()
        transfer = self._transfer(lambda pipe: content.extend(pipe.read()), method, self._handle)
        with transfer as value:
            pass
        return value, json.loads(content)

    @contextlib.contextmanager
    def _transfer(self, read: Callable[[IO[bytes]], None], *request: object) -> Iterator[Any]:
        """Send a request and yield its value, while `read` consumes its content in a thread.

        Leaving the context waits for `read` to finish.
        """
        reply, descriptors = self._call(*request)

        def drain() -> None:
            with open(descriptors[0], "rb") as pipe:
                read(pipe)

        with ThreadPoolExecutor(1) as reader:
            reading = reader.submit(drain)
            try:
                yield reply["value"]
            finally:
                try:
                    # skopeo closes the pipe only on this call.
                    self._call("FinishPipe", reply["pipeid"])
                except TimeoutError:
                    self._process.kill()
                    raise
                finally:
                    # Raise the reader's own error: skopeo would report only a broken pipe.
                    reading.result()

    def _call(self, *request: object) -> tuple[dict[str, Any], list[int]]:
        packet = b""
        with contextlib.suppress(ConnectionError):
            self._socket.send(json.dumps({"method": request[0], "args": request[1:]}).encode())
            packet, descriptors, _, _ = socket.recv_fds(self._socket, _MAX_REPLY_BYTES, 1)
        if not packet:
            status = self._process.wait()
            self._log.seek(0)
            raise ProxyError(self._log.read().decode(errors="replace") or f"status {status}")
        reply = json.loads(packet)
        if not reply["success"]:
            raise ProxyError(reply["error"])
        return reply, descriptors


def _save(layer: Layer, directory: str, pipe: IO[bytes]) -> None:
    try:
        with open(layer.path_in(directory), "wb") as file:
            while chunk := pipe.read(_CHUNK_BYTES):
                # The download limit was checked against the declared size.
                if file.tell() + len(chunk) > layer.size:
                    raise ProxyError(f"size mismatch: {layer.digest} is over {layer.size} bytes")
                file.write(chunk)
    except OSError as error:
        raise ProxyError(str(error)) from None
