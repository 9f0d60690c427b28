"""Talks to an image registry through skopeo, which verifies TLS and each blob's digest."""

import base64
import json
import os
import re
import subprocess

from envd import wire
from envd.build_tasks import AwsKeys, Password, Pull
from envd.builder import Failed

_HOME = "/run/envd/registry"  # In memory, so that no password reaches the disk.
_TRUSTED = f"{_HOME}/trusted.pem"
_INSPECT_TIMEOUT_S = 120
_CAUSES = {
    "no image found in": "wrong architecture: it has no variant for this server",
    "digest did not match|digest mismatch|does not match provided manifest digest|size mismatch": (
        "the image is damaged"
    ),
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
        # By registry, so that a mirror gets none.
        logins = {task.registry: {"auth": _encoded(login)}} if login else {}
        _write(f"{_HOME}/auth.json", json.dumps({"auths": logins}))

    def inspect(self) -> bytes:
        arguments = ["inspect", "--no-tags", self._image + self._task.version]
        return self._skopeo(arguments, _INSPECT_TIMEOUT_S)

    def download(self, digest: str, directory: str) -> None:
        options = ["--quiet", "--remove-signatures", "--retry-times=2"]
        self._skopeo(["copy", *options, f"{self._image}@{digest}", f"dir:{directory}"], None)

    def _skopeo(self, arguments: list[str], timeout_s: float | None) -> bytes:
        options = ["--insecure-policy", f"--registries-conf={_HOME}/registries.conf"]
        options += [f"--tmpdir={_HOME}", f"--override-arch={self._task.architecture}"]
        variables = {
            "HOME": _HOME,
            "GODEBUG": "netdns=go",
            "REGISTRY_AUTH_FILE": f"{_HOME}/auth.json",
            "SSL_CERT_FILE": _TRUSTED,
        }
        command = [*runtime_program("skopeo"), *options, *arguments]
        try:
            result = subprocess.run(command, env=variables, capture_output=True, timeout=timeout_s)
        except subprocess.TimeoutExpired:
            raise Failed(f"the registry did not answer within {timeout_s} s") from None
        if result.returncode:
            raise Failed(_explain(result.stderr.decode(errors="replace")))
        return result.stdout


def _explain(complaint: str) -> str:
    detail = complaint.rpartition('msg="')[2].strip().removesuffix('"').replace("\\", "")
    causes = (cause for words, cause in _CAUSES.items() if re.search(words, detail, re.IGNORECASE))
    return f"{next(causes, 'the registry cannot be used')} ({detail[-1000:]})"


def _encoded(login: Password) -> str:
    return base64.b64encode(f"{login.username}:{login.password}".encode()).decode()


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
