"""The runtime drive's own builder and skopeo, in a chroot, against a registry on loopback."""

import gzip
import json
import os
import ssl
import subprocess

import msgspec
import pytest

from engine.host.architecture import architecture
from engine.util import certificates
from engine.vm.images.parts import build_parts
from envd import build_tasks
from tests.support.assets import CACHE
from tests.support.loopback import serving
from tests.support.registry import OCI, archive, digest, entry, image

CPU = architecture().debian_name
DOCKER = "application/vnd.docker"
LAYERS = [gzip.compress(archive(entry(f"file{number}", b"x" * number))) for number in range(8)]
ENTER = """
mount -t tmpfs -o size=$3 root "$1"; cd "$1"; mkdir .runtime dev etc proc run
mount -o loop,ro "$2" .runtime; mount -t proc proc proc; mount -t tmpfs run run
cp -a /dev/null /dev/urandom dev; echo 127.0.0.1 registry.test > etc/hosts
chroot . /.runtime/bin/builder; echo; echo file*
"""


class Hub:
    def __init__(self, root):
        self.root, self.ca = root, certificates.make_ca("Test")
        self.files, self.asked, self.hiccups = {"/v2/": ("application/json", b"{}")}, [], {}

    def answer(self, path):
        self.asked.append(path)
        if self.hiccups.get(path):
            self.hiccups[path] -= 1
            return 502, "text/plain", b""
        return (200, *self.files[path]) if path in self.files else (404, "text/plain", b"not found")

    def add(self, manifest, blobs=()):
        """Serve `manifest` under the tag `latest`, and return its descriptor."""
        kind, body = manifest["mediaType"], json.dumps(manifest).encode()
        for version in ("latest", digest(body)):
            self.files[f"/v2/app/manifests/{version}"] = kind, body
        self.files |= {blob_path(blob): ("application/octet-stream", blob) for blob in blobs}
        return {"mediaType": kind, "digest": digest(body), "size": len(body)}

    def add_index(self, *cpus):
        variants = [
            self.add(*image(*LAYERS, variables=["A=b=c"], cpu=cpu))
            | {"platform": {"os": "linux", "architecture": cpu}}
            for cpu in cpus
        ]
        self.add({"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": variants})

    def pull(self, *, version=":latest", only_check=False, disk="64m"):
        """Return the outcome, and the names of the unpacked files."""
        host, trusted = f"registry.test:{self.port}", certificates.public_part(self.ca)
        task = build_tasks.Pull(host, "app", version, CPU, None, None, trusted, only_check)
        command = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", ENTER, "sh"]
        command += [self.root, build_parts(CACHE)["runtime"], disk]
        printed = subprocess.check_output(command, input=msgspec.json.encode(task) + b"\n")
        outcome, names = printed.decode().splitlines()
        return msgspec.json.decode(outcome, type=build_tasks.Outcome), names.split()

    def manifest_requests(self):
        return sum("/manifests/" in path for path in self.asked)

    def layer_requests(self):
        return sum(path in map(blob_path, LAYERS) for path in self.asked)


def blob_path(blob):
    return f"/v2/app/blobs/{digest(blob)}"


@pytest.fixture
def hub(workspace, tmp_path):
    hub, tls = Hub(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (tmp_path / "tls.pem").write_bytes(certificates.issue_certificate(hub.ca, "registry.test", 9))
    tls.load_cert_chain(tmp_path / "tls.pem")
    with serving(hub.answer, tls) as hub.port:
        yield hub


@pytest.mark.parametrize(("form", "manifests"), [("oci", 1), ("docker", 1), ("index", 2)])
def test_each_manifest_and_layer_is_fetched_once(hub, form, manifests):
    manifest, blobs = image(*LAYERS, LAYERS[0], variables=["A=b=c"])
    if form == "docker":
        manifest["mediaType"] = f"{DOCKER}.distribution.manifest.v2+json"
        manifest["config"]["mediaType"] = f"{DOCKER}.container.image.v1+json"
        for layer in manifest["layers"]:
            layer["mediaType"] = f"{DOCKER}.image.rootfs.diff.tar.gzip"
    hub.add(manifest, blobs)
    if form == "index":
        hub.add_index("s390x", CPU)
    outcome, names = hub.pull()
    assert outcome == build_tasks.Outcome(variables={"A": "b=c"}) and len(names) == len(LAYERS)
    assert (hub.manifest_requests(), hub.layer_requests()) == (manifests, len(LAYERS))


def test_a_check_of_access_fetches_no_layer(hub):
    hub.add(*image(*LAYERS))
    assert hub.pull(only_check=True)[0].error is None
    assert (hub.manifest_requests(), hub.layer_requests()) == (1, 0)


@pytest.mark.parametrize(
    ("layers", "size", "cpu", "complaint"),
    [
        (129, 1, CPU, "129 layers are over the limit of 128"),
        (9, 2**30, CPU, "over the limit of 8 GiB"),
        (1, 1, "s390x", "it is for linux/s390x"),
    ],
)
def test_an_image_over_a_limit_is_refused_before_any_layer(hub, layers, size, cpu, complaint):
    manifest, blobs = image(LAYERS[0], cpu=cpu)
    manifest["layers"] = layers * [manifest["layers"][0] | {"size": size}]
    hub.add(manifest, blobs)
    assert complaint in hub.pull()[0].error
    assert (hub.manifest_requests(), hub.layer_requests()) == (1, 0)


def test_an_image_that_is_not_there_is_named(hub):
    assert "the image was not found" in hub.pull()[0].error
    hub.add_index("s390x")
    assert "no variant for this server" in hub.pull()[0].error


@pytest.mark.parametrize(
    "served",
    [LAYERS[1][::-1], LAYERS[1][:-1], LAYERS[1] + b"x", bytes(8 * 2**20)],
    ids=["altered", "short", "long", "larger than the disk"],
)
def test_a_layer_that_differs_from_its_manifest_is_refused(hub, served):
    hub.add(*image(*LAYERS))
    hub.files[blob_path(LAYERS[1])] = "application/octet-stream", served
    outcome, names = hub.pull(disk="4m")
    assert "the image is damaged" in outcome.error and names == ["file*"]


def test_a_manifest_that_differs_from_its_digest_is_refused(hub):
    wanted = hub.add(*image(LAYERS[0]))["digest"]
    hub.add(*image(LAYERS[1]))
    hub.files[f"/v2/app/manifests/{wanted}"] = hub.files["/v2/app/manifests/latest"]
    assert "the image is damaged" in hub.pull(version=f"@{wanted}")[0].error


def test_an_image_larger_than_the_disk_says_so(hub):
    hub.add(*image(archive(entry("file", os.urandom(8 * 2**20)))))
    assert "the image does not fit the disk" in hub.pull(disk="4m")[0].error


@pytest.mark.parametrize(("hiccups", "succeeds"), [(1, True), (99, False)])
def test_a_failed_layer_is_tried_again_without_the_manifest(hub, hiccups, succeeds):
    hub.add(*image(*LAYERS))
    hub.hiccups[blob_path(LAYERS[2])] = hiccups
    error = hub.pull()[0].error
    assert error is None if succeeds else "the registry cannot be used" in error
    assert hub.manifest_requests() == 1


def test_an_image_in_dockers_first_format_is_still_pulled(hub):
    config = {"id": 64 * "a", "os": "linux", "architecture": CPU, "config": {"Env": ["A=b"]}}
    manifest = {"schemaVersion": 1, "mediaType": f"{DOCKER}.distribution.manifest.v1+json"}
    manifest["fsLayers"] = [{"blobSum": digest(LAYERS[1])}]
    manifest["history"] = [{"v1Compatibility": json.dumps(config)}]
    hub.add(manifest, LAYERS)
    assert hub.pull() == (build_tasks.Outcome(variables={"A": "b"}), ["file1"])
