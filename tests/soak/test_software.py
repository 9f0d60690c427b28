"""Templates that install packages, from repositories on the simulated internet."""

import gzip
import hashlib
import json
import subprocess
import sys

import pytest
from e2b import Template

from tests.support import assets, soak_assets
from tests.support.builds import build, start
from tests.support.clients import client_environment, operate
from tests.support.egress import only, root
from tests.support.guest import sh
from tests.support.internet import FORBIDDEN
from tests.support.registry import Registry, archive, entry

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]
FETCH = "tiny wget -T 60 -qO-"


def last_line_of(server, example, *arguments):
    command = [sys.executable, assets.REPOSITORY / "examples" / example, *arguments]
    result = subprocess.run(command, env=client_environment(server), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
    return result.stdout.splitlines()[-1]


def assert_policy_holds(internet, sandbox, run):
    assert root(sandbox, f"{run} {FETCH} http://allowed.test/") == "allowed.test says hello"
    for target in ("forbidden.test", FORBIDDEN):
        assert "hello" not in root(sandbox, f"{run} {FETCH} http://{target}/")
    assert FORBIDDEN not in [address for address, _ in internet.syns]


def test_docker_and_compose_run_containers_under_the_network_policy(server, internet):
    internet.files |= soak_assets.debian_archive()
    build(Template().from_base_image().run_cmd(soak_assets.USE_ARCHIVE, user="root"))
    assert last_line_of(server, "containers.py", "built") == "Hello from a container"
    internet.reset()

    sandbox = start("docker", network=only("allowed.test"))
    assert (
        sh(sandbox, "sudo systemctl is-active docker; docker info -f {{.Driver}}")
        == "active\noverlay2"
    )
    assert_policy_holds(internet, sandbox, "docker run --rm")
    assert "hello" not in root(sandbox, f"docker run --rm --net host {FETCH} http://{FORBIDDEN}/")
    sh(sandbox, "printf 'FROM tiny\\nRUN echo layer > /index.html' | docker build -t site -")
    sh(sandbox, "docker network create own && docker run -d --net own --name web site httpd -f")
    sandbox.pause()
    (fork,) = sandbox.connect().fork(timeout=3600)
    assert sh(fork, f"docker run --rm --net own {FETCH} http://web/") == "layer"


def test_podman_runs_containers_as_root_and_as_user(server, internet):
    internet.files |= soak_assets.debian_archive()
    template = Template().from_base_image().run_cmd(soak_assets.USE_ARCHIVE, user="root")
    packages = ["podman", "aardvark-dns", "passt", "uidmap"]
    build(template.apt_install(packages, no_install_recommends=True), memory_mb=1024)
    internet.reset()

    sandbox = start(network=only("allowed.test"))
    for user in ("root", "user"):
        sh(sandbox, "tar -C /.runtime -c bin --exclude=bash | podman import - tiny", user=user)
        assert sh(sandbox, "podman info -f {{.Store.GraphDriverName}}", user=user) == "overlay"
    assert "10.88." in root(sandbox, "podman run --rm tiny ip address")
    assert_policy_holds(internet, sandbox, "podman run --rm")
    assert sh(sandbox, f"podman run --rm {FETCH} http://allowed.test/") == "allowed.test says hello"


def test_a_debian_image_gains_systemd_and_boots_without_it_too(server, internet, workspace):
    internet.files |= soak_assets.debian_archive()
    source = soak_assets.USE_ARCHIVE.split("'")[1].encode()
    layers = assets.debian_layer().read_bytes(), archive(entry("etc/apt/sources.list", source))
    with Registry(internet, workspace / "debian-registry", 5002) as registry:
        template = Template().from_image(registry.push("debian", *layers))
        build(template.run_cmd("sudo systemd-run --wait touch /by-a-unit"))
    sandbox = start()
    report = (
        "cat /proc/1/comm; ls /by-a-unit; systemctl -q --failed; systemctl is-system-running; :"
    )
    assert sh(sandbox, report).split() == ["systemd", "/by-a-unit", "running"]
    public = sandbox.files.read("/run/ssh-host-key.pub").strip()
    assert public in sh(sandbox, "ssh-keyscan -T 120 localhost")

    sh(sandbox, "rm /usr/lib/*/systemd/libsystemd-core*", user="root")
    sandbox.pause(mode="filesystem")
    sandbox.connect(request_timeout=180)
    assert sh(sandbox, "cat /proc/1/comm") != "systemd"
    assert sandbox.files.read("/run/ssh-host-key.pub").strip() == public


def test_the_example_publishes_an_agent(server, internet):
    """The simulated npm registry serves a stand-in for the agent's package."""
    package = {"name": "@openai/codex", "version": "1.0.0", "bin": {"codex": "codex"}}
    tarball = gzip.compress(
        archive(
            entry("package/package.json", json.dumps(package).encode()),
            entry("package/codex", b"#!/bin/sh\necho stand-in $1"),
        )
    )
    package["dist"] = {
        "tarball": "http://packages.test/a.tgz",
        "shasum": hashlib.sha1(tarball).hexdigest(),
    }
    listing = {
        "name": package["name"],
        "versions": {"1.0.0": package},
        "dist-tags": {"latest": "1.0.0"},
    }
    internet.files |= {"/@openai%2fcodex": json.dumps(listing).encode(), "/a.tgz": tarball}
    use_registry = "npm config set --global registry http://packages.test/"
    build(Template().from_base_image().run_cmd(use_registry, user="root"))
    flags = "--base", "built", "--data-dir", server.data
    assert last_line_of(server, "shared_agent.py", *flags) == "stand-in --version"
    operate(server, "unpublish", "codex")
