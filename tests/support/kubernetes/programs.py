"""Kubernetes, Helm and SeaweedFS from conda-forge, and containerd and etcd from Debian."""

import os
import shutil
import subprocess
import sys

from engine.vm.images.cache import cached, content_key
from tests.support.assets import CACHE, debian_program

# 1.35 refuses cgroup v1 by default, and is the last to run on Debian's containerd.
KUBERNETES = "1.34.3"
PACKAGES = [f"kubernetes-{part}={KUBERNETES}" for part in ("server", "node", "client")]
PACKAGES += ["kubernetes-helm=4", "runc", "cni-plugins", "seaweedfs"]


def conda_forge():
    def build(product):
        # The Makefile looks for it first, since sudo has a PATH of its own.
        if not (program := os.environ.get("TEST_MICROMAMBA") or shutil.which("micromamba")):
            sys.exit("micromamba is not on the PATH. It fetches Kubernetes, so install it first")
        create = [program, "create", "--yes", "--quiet", "--no-rc", "--always-copy"]
        places = ["--root-prefix", product / "downloads", "--prefix", product / "env"]
        places += ["--relocate-prefix", product.with_name(key) / "env"]  # Where it will be.
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, *places, *channel, *PACKAGES], check=True)
        shutil.rmtree(product / "downloads")

    key = content_key(*PACKAGES)
    return cached(CACHE, "test-kubernetes", key, "Fetching Kubernetes", build) / "env"


def search_path():
    """Return a PATH on which all of them are."""
    debian = [debian_program(package, "usr/bin") for package in ("containerd", "etcd-server")]
    return ":".join(map(str, [conda_forge() / "bin", *debian, os.environ["PATH"], "/usr/sbin"]))
