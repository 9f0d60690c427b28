"""Debian's image registry, on the simulated internet's loopback device, and images for it."""

import contextlib
import gzip
import hashlib
import io
import json
import subprocess
import tarfile

import httpx

from engine.host.architecture import architecture
from engine.util import certificates
from engine.vm.images.parts import guest_packages
from tests.support import assets
from tests.support.internet import API, PUBLIC_CA
from tests.support.waiting import accepts, eventually

USERNAME, PASSWORD = "builder", "s3cret 'pass\""
PASSWORD_HASH = "$2b$04$ou3ATeVj2eUjIbWCSzLaa.akbR9Ex6uYSk1NIs1UhIdVintNmNZRO"
OCI = "application/vnd.oci.image"


def entry(name, content=b"", kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = (
        kind,
        len(content),
        0o755 if kind == tarfile.DIRTYPE else 0o644,
    )
    for key, value in fields.items():
        setattr(info, key, value)
    return info, content


def directory(name):
    return entry(name, kind=tarfile.DIRTYPE)


def symlink(name, target):
    return entry(name, kind=tarfile.SYMTYPE, linkname=target)


def archive(*entries):
    """Headers are written as given, true or not."""
    blocks = (
        info.tobuf(tarfile.PAX_FORMAT) + content + bytes(-len(content) % 512)
        for info, content in entries
    )
    return b"".join(blocks) + bytes(1024)


def busybox_layer():
    program = guest_packages(assets.CACHE) / "usr/bin/busybox"
    applets = subprocess.check_output([program, "--list"], text=True).split()
    links = [entry(f"bin/{each}", kind=tarfile.LNKTYPE, linkname="bin/busybox") for each in applets]
    links = [link for link in links if link[0].name != "bin/busybox"]
    return gzip.compress(archive(entry("bin/busybox", program.read_bytes(), mode=0o755), *links), 1)


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def image(*layers, variables=(), cpu=None):
    """Return its manifest and its blobs."""

    def described(kind, data):
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}

    config = {"architecture": cpu or architecture().debian_name, "os": "linux"}
    config["config"] = {"Env": list(variables), "User": "nobody", "WorkingDir": "/ignored"}
    config["rootfs"] = {"type": "layers", "diff_ids": list(map(digest, layers))}
    config = json.dumps(config).encode()
    kinds = {b"\x1f\x8b": "layer.v1.tar+gzip", b"\x28\xb5": "layer.v1.tar+zstd"}
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": described("config.v1+json", config),
        "layers": [described(kinds.get(each[:2], "layer.v1.tar"), each) for each in layers],
    }
    return manifest, [config, *layers]


class Registry(contextlib.ExitStack):
    def __init__(self, internet, home, port, *, locked=False):
        super().__init__()
        self.host, self.storage = f"registry.test:{port}", home / "storage"
        home.mkdir(exist_ok=True)
        (home / "tls.pem").write_bytes(
            certificates.issue_certificate(PUBLIC_CA, "registry.test", 9)
        )
        (home / "passwords").write_text(f"{USERNAME}:{PASSWORD_HASH}\n")
        tls = {"certificate": str(home / "tls.pem"), "key": str(home / "tls.pem")}
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(self.storage)}},
            "http": {"addr": f"{API}:{port}", "relativeurls": True, "tls": tls},
        }
        if locked:
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(home / "passwords")}}
        (home / "config.yml").write_text(json.dumps(config))
        command = ["setpriv", "--pdeathsig", "KILL", assets.registry_program(), "serve"]
        with internet.namespace.entered(), (home / "log").open("wb") as log:
            process = subprocess.Popen([*command, home / "config.yml"], stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)
        self._client = self.enter_context(
            httpx.Client(
                base_url=f"https://{API}:{port}",
                verify=False,
                trust_env=False,
                auth=(USERNAME, PASSWORD),
                timeout=120,
            )
        )
        eventually(lambda: accepts(API, port))

    def push(self, name, *layers, **options):
        """Return the image's full name."""
        repository, _, tag = name.partition(":")
        manifest, blobs = image(*layers, **options)
        for blob in blobs:
            started = self._client.post(f"/v2/{repository}/blobs/uploads/").raise_for_status()
            place = f"{started.headers['location']}&digest={digest(blob)}"
            self._client.put(place, content=io.BytesIO(blob)).raise_for_status()
        self._client.put(
            f"/v2/{repository}/manifests/{tag or 'latest'}",
            json=manifest,
            headers={"Content-Type": manifest["mediaType"]},
        ).raise_for_status()
        return f"{self.host}/{name}"
