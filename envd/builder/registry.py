"""Talks to an image registry through skopeo, which verifies TLS and each blob's digest."""

import base64
import contextlib
import functools
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator

import msgspec

from envd import wire
from envd.build_tasks import AwsKeys, Password, Pull
from envd.builder import Failed
from envd.builder.description import Description
from envd.builder.image_proxy import ImageProxy, ProxyError

_HOME = "/run/envd/registry"  # In memory, so that no password reaches the disk.
_TRUSTED = f"{_HOME}/trusted.pem"
_VARIABLES = {
    "HOME": _HOME,
    "GODEBUG": "netdns=go",
    "REGISTRY_AUTH_FILE": f"{_HOME}/auth.json",
    "SSL_CERT_FILE": _TRUSTED,
}
_INSPECT_TIMEOUT_S = 120
_SILENT = f"the registry did not answer within {_INSPECT_TIMEOUT_S} s"
_LAYERS_AT_ONCE = 6
_ATTEMPTS = 3
_CAUSES = {
    "no image found in": "wrong architecture: it has no variant for this server",
    "digest did not match|digest mismatch|does not match provided manifest digest|size mismatch": (
        "the image is damaged"
    ),
    r"corrupted blob|expected -?\d+ bytes in blob": "the image is damaged",
    "manifest unknown|name unknown|not found": "the image was not found",
    "unauthorized|authentication required|access to the resource is denied|invalid username": (
        "the registry refused access: the credentials are wrong or missing, "
        "or there is no such image"
    ),
    "x509|tls:|HTTP response to HTTPS": "the registry has no certificate that this server trusts",
    "no space left": "the image does not fit the disk",
}


def runtime_program(name: str) -> list[str]:
    loader = ["/.runtime/lib/ld.so", "--inhibit-cache", "--library-path", "/.runtime/lib"]
    return [*loader, f"/.runtime/libexec/{name}"]


class Registry:
    def __init__(self, task: Pull) -> None:
        self._task, self._image = task, f"docker://{task.registry}/{task.repository}"
        for directory in (_HOME, "/etc"):
            os.makedirs(directory, exist_ok=True)
        _write("/etc/resolv.conf", f"nameserver {wire.HOST_ADDRESS}\n")
        _write(_TRUSTED, task.trusted)
        mirror = f"mirror = [{{ location = {json.dumps(task.hub_mirror)} }}]\n"
        hub = '[[registry]]\nlocation = "docker.io"\n'
        _write(f"{_HOME}/registries.conf", hub + mirror if task.hub_mirror else "")
        login = task.login
        if isinstance(login, AwsKeys):
            from envd.builder.ecr import exchange

            login = exchange(login, _TRUSTED)
        # The login is keyed by registry, so that it is never sent to a mirror.
        logins = {task.registry: {"auth": _encoded(login)}} if login else {}
        _write(f"{_HOME}/auth.json", json.dumps({"auths": logins}))

    @contextlib.contextmanager
    def open_image(self) -> Iterator[tuple[Description, Callable[[str], None]]]:
        """Yield the image's description, and a function that downloads its layers to a directory.

        `inspect` and then `download` would each fetch the manifests, which Docker Hub meters.
        """
        try:
            with ImageProxy(self._command(), _VARIABLES, _INSPECT_TIMEOUT_S) as proxy:
                if image := proxy.open(self._image + self._task.version):
                    yield image, functools.partial(_download_layers, proxy, image)
                    return
        except TimeoutError:
            raise Failed(_SILENT) from None
        except ProxyError as error:
            raise Failed(_explain(str(error))) from None
        image = msgspec.json.decode(self.inspect(), type=Description)
        yield image, functools.partial(self.download, image.digest)

    def inspect(self) -> bytes:
        arguments = ["inspect", "--no-tags", self._image + self._task.version]
        return self._skopeo(arguments, _INSPECT_TIMEOUT_S)

    def download(self, digest: str, directory: str) -> None:
        options = ["--quiet", "--remove-signatures", "--retry-times=2"]
        self._skopeo(["copy", *options, f"{self._image}@{digest}", f"dir:{directory}"], None)

    def _command(self) -> list[str]:
        options = ["--insecure-policy", f"--registries-conf={_HOME}/registries.conf"]
        options += [f"--tmpdir={_HOME}", f"--override-arch={self._task.architecture}"]
        return [*runtime_program("skopeo"), *options]

    def _skopeo(self, arguments: list[str], timeout_s: float | None) -> bytes:
        command = [*self._command(), *arguments]
        try:
            result = subprocess.run(command, env=_VARIABLES, capture_output=True, timeout=timeout_s)
        except subprocess.TimeoutExpired:
            raise Failed(_SILENT) from None
        if result.returncode:
            raise Failed(_explain(result.stderr.decode(errors="replace")))
        return result.stdout


def _download_layers(proxy: ImageProxy, image: Description, directory: str) -> None:
    os.makedirs(directory, exist_ok=True)
    layers = list({layer.digest: layer for layer in image.layers}.values())
    for first in range(0, len(layers), _LAYERS_AT_ONCE):
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                proxy.download(layers[first : first + _LAYERS_AT_ONCE], directory)
                break
            except ProxyError as error:
                # A retry cures none of the known causes.
                if attempt == _ATTEMPTS or _cause(str(error)):
                    raise
                time.sleep(attempt)


def _cause(detail: str) -> str | None:
    causes = (cause for words, cause in _CAUSES.items() if re.search(words, detail, re.IGNORECASE))
    return next(causes, None)


def _explain(complaint: str) -> str:
    detail = complaint.rpartition('msg="')[2].strip().removesuffix('"').replace("\\", "")
    return f"{_cause(detail) or 'the registry cannot be used'} ({detail[-1000:]})"


def _encoded(login: Password) -> str:
    return base64.b64encode(f"{login.username}:{login.password}".encode()).decode()


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
