import base64
import gzip
import json
import os
import subprocess
import tarfile

import pytest
from e2b import BuildException, Template, wait_for_port

from engine.store.files import data_ranges
from tests.support import assets
from tests.support.builds import build, start
from tests.support.guest import sh
from tests.support.registry import (
    PASSWORD,
    USERNAME,
    Registry,
    archive,
    busybox_layer,
    digest,
    directory,
    entry,
    image,
    symlink,
)

TINY = archive(entry("file"))


@pytest.fixture(scope="module")
def registry(simulation, workspace):
    with Registry(simulation, workspace / "registry", 5000) as registry:
        yield registry


@pytest.fixture(scope="module")
def locked(simulation, workspace):
    with Registry(simulation, workspace / "locked-registry", 5001, locked=True) as registry:
        yield registry


def refusal(template):
    with pytest.raises(BuildException) as caught:
        build(template)
    return str(caught.value)


def holds(path, *secrets):
    with path.open("rb") as file:
        for first, end in data_ranges(file.fileno()):
            data = os.pread(file.fileno(), end - first, first)
            if any(each in data for each in secrets):
                return True
    return False


def serve_as_registry(internet, manifest, blobs):
    """Serve an image as plain files, so that a test can send what a real registry would not."""
    internet.files["/v2/"] = b"{}"
    for version in ("latest", digest(json.dumps(manifest).encode())):
        internet.files[f"/v2/app/manifests/{version}"] = json.dumps(manifest).encode()
    internet.files |= {f"/v2/app/blobs/{digest(blob)}": blob for blob in blobs}


def test_an_image_with_whiteouts_and_no_programs_is_unpacked_and_runs(server, internet, registry):
    lower = archive(
        *(
            entry(name, b"lower")
            for name in ("d/kept", "d/gone", "d/tree/a", "opaque/old", "d/type")
        ),
        entry("opaque/sub/old"),
        entry("/d/absolute", b"here"),
        entry("d/setuid", uid=7, gid=8, mode=0o4755),
        entry("d/null", kind=tarfile.CHRTYPE, devmajor=1, devminor=3),
        entry("d/through"),
        symlink("link", "/d"),
        symlink("up", "../../../.."),
        symlink("run", "/d"),
    )
    upper = archive(
        entry("d/.wh.gone"),
        entry("d/.wh.tree"),
        entry("opaque/sub/new"),
        entry("opaque/.wh..wh..opq"),
        directory("d/type"),
        entry("link/.wh.through"),
        entry("up/d/confined"),
        entry("up/.runtime/init", b"overwritten"),
    )
    last = subprocess.check_output("zstd", input=archive(entry("d/kept", b"upper")))
    variables = ["PATH=/opt/bin:/bin", "FROM_IMAGE=a=b"]
    name = registry.push("layers", lower, gzip.compress(upper), last, variables=variables)
    build(Template().from_image(name).run_cmd('echo "$FROM_IMAGE" > seen'))
    sandbox = start()
    assert sorted(sh(sandbox, "find /d /opaque -mindepth 1").split()) == [
        *(f"/d/{each}" for each in ("absolute", "confined", "kept", "null", "setuid", "type")),
        "/opaque/sub",
        "/opaque/sub/new",
    ]
    assert sh(sandbox, "cat /d/kept; stat -c ' %u:%g %a' /d/setuid") == "upper 7:8 4755"
    assert sh(sandbox, "stat -c %F /d/null /d/type") == "character special file\ndirectory"
    assert sh(sandbox, "cat seen; echo $FROM_IMAGE $PATH; pwd; whoami").split() == [
        *("a=b", "a=b", "/opt/bin:/bin", "/home/user", "user")
    ]


@pytest.mark.soak
def test_a_debian_image_builds_with_no_python_and_no_package_mirror(server, internet, registry):
    variables = ["PATH=/opt/bin:/usr/sbin:/usr/bin"]
    name = registry.push("debian", assets.debian_layer().read_bytes(), variables=variables)
    log = build(Template().from_image(name).make_symlink(".bashrc", "link"))
    assert any(line.startswith("Could not install sudo curl") for line in log)
    assert sh(start(), "echo $PATH; id -un; test -s link && ! type python3 2>&-").split() == [
        *("/opt/bin:/usr/sbin:/usr/bin", "user")
    ]


def test_a_private_image_needs_its_password_which_is_never_stored(server, internet, locked):
    name = locked.push("team/busybox:1", busybox_layer())

    def template(password):
        served = Template().from_image(name, USERNAME, password).run_cmd("echo hi > index.html")
        return served.set_start_cmd("httpd -f -p 8000", wait_for_port(8000))

    before = server.checkpoints()
    log = build(template(PASSWORD))
    made = server.checkpoints() - before
    with start() as sandbox:
        assert server.request("GET", "/", host=f"8000-{sandbox.sandbox_id}").text == "hi\n"
        assert "allowed.test says hello" in sh(sandbox, "wget -qO- http://allowed.test/")
    # The cache opens nothing that the registry would not.
    for denied in (template("wrong"), Template().from_image(name)):
        assert "the credentials are wrong or missing" in refusal(denied)

    assert "s3cret" not in "".join(log) + server.log.read_text()
    encoded = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode())
    stored = [*server.data.glob("*.db*"), *server.store.glob("logs/*")]
    stored += [path for each in made for name in ("disk", "memory") for path in each.glob(name)]
    assert not [path for path in stored if holds(path, b"s3cret", encoded)]


def test_an_unusable_image_is_refused_with_the_reason(server, internet, registry):
    def refused(name):
        return refusal(Template().from_image(name))

    assert "the image was not found" in refused(f"{registry.host}/absent")
    assert "it is for linux/s390x" in refused(registry.push("foreign", TINY, cpu="s390x"))
    cut = gzip.compress(archive(entry("file", bytes(range(256)) * 99)))[:-30]
    assert "layer 2: the archive is damaged" in refused(registry.push("cut", TINY, cut))
    assert "no certificate that this server trusts" in refused("untrusted.test/app")
    assert "invalid image name" in refused("Upper/Case; rm")

    manifest, blobs = image(TINY)
    serve_as_registry(internet, manifest, blobs)
    internet.files[f"/v2/app/blobs/{digest(TINY)}"] = archive(entry("evil"))
    assert "the image is damaged" in refused("lying.test/app")
    manifest["layers"][0]["size"] = 9 * 2**30
    serve_as_registry(internet, manifest, blobs)
    assert "over the limit of 8 GiB" in refused("huge.test/app")
    manifest["layers"] = 129 * image(TINY)[0]["layers"]
    serve_as_registry(internet, manifest, blobs)
    assert "129 layers are over the limit of 128" in refused("huge.test/app")


def test_neither_a_pull_nor_its_redirects_reach_a_private_address(server, internet):
    manifest, blobs = image(TINY)
    serve_as_registry(internet, manifest, blobs[:1])
    internet.redirects[f"/v2/app/blobs/{digest(TINY)}"] = "https://10.9.8.7/blob"
    assert "The gateway refused 10.9.8.7" in refusal(Template().from_image("redirecting.test/app"))
    assert "cannot use the image" in refusal(Template().from_image("intranet.test/app"))
    assert "redirecting.test" in internet.hosts_asked()
    assert not [address for address, _ in internet.syns if address.startswith("10.")]


def test_docker_hub_names_go_to_the_mirror_with_no_credentials(server, internet):
    serve_as_registry(internet, *image(TINY, cpu="s390x"))
    internet.files |= {
        path.replace("/app/", "/hub/library/app/"): data for path, data in internet.files.items()
    }
    server.restart("--registry-mirror", "hub-mirror.test/hub")
    try:
        assert "linux/s390x" in refusal(Template().from_image("app", USERNAME, PASSWORD))
    finally:
        server.stop()
    asked = [each for each in internet.requests if each.sni == "hub-mirror.test"]
    assert "/v2/hub/library/app/manifests/latest" in [each.path for each in asked]
    assert not any(each.header("authorization") for each in asked)


def test_cloud_registries_get_their_own_kind_of_login(server, internet, locked):
    name = locked.push("cloud", TINY, cpu="s390x")  # Only a pull that got in can tell.
    token = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
    internet.files["/"] = json.dumps(
        {"authorizationData": [{"authorizationToken": token}]}
    ).encode()
    assert "s390x" in refusal(Template().from_aws_registry(name, "AKID", "secret", "eu-west-1"))
    [asked] = internet.requests
    assert asked.sni == "api.ecr.eu-west-1.amazonaws.com"
    assert asked.header("authorization")[0].startswith("AWS4-HMAC-SHA256 Credential=AKID/")
    assert "credentials are wrong" in refusal(Template().from_gcp_registry(name, {"type": "key"}))
