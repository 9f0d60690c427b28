"""Builds deploy/Containerfile without Docker: one cached layer for each RUN, made in a chroot."""

import hashlib
import json
import os
import shutil
import ssl
import stat
import tarfile
from functools import partial
from pathlib import Path

from engine.host import package_tools, tools
from engine.host.architecture import architecture
from engine.vm.images import debian
from engine.vm.images.cache import cached, content_key
from tests.support.assets import CACHE, REPOSITORY, npm_variables

CONTAINERFILE = REPOSITORY / "deploy/Containerfile"
NAME, PAUSE = "localhost/e2b-compat", "localhost/pause:1"
TAGS = ("1", "2")  # The same image twice, so that a test can upgrade.
SUITES = {"debian:12-slim": "bookworm"}
# What a builder lends to each step, and keeps out of the layer.
IN_CHROOT = """
mount -t overlay -o "lowerdir=$1,upperdir=tree,workdir=work" layer root
mount -t proc proc root/proc
mount -t tmpfs run root/run
mount --rbind /dev root/dev
for file in /etc/resolv.conf /etc/hosts; do mount --bind -o ro $file root$file; done
cp "$2" root/run/trust.pem
exec chroot root /bin/sh -c "$3"
"""


def instructions():
    lines = [each for each in CONTAINERFILE.read_text().splitlines() if not each.startswith("#")]
    return [each.split(" ", 1) for each in "\n".join(lines).replace("\\\n", "").split("\n") if each]


def context(source):
    """The files that `COPY source` takes, by the list of exceptions in the ignore file."""
    rules = Path(f"{CONTAINERFILE}.dockerignore").read_text().split()
    kept = [REPOSITORY / each[1:] for each in rules if each.startswith("!")]
    files = [path for each in kept for path in (each, *each.rglob("*")) if path.is_file()]
    files = [path for path in files if not {"__pycache__", "node_modules"} & set(path.parts)]
    return sorted(path for path in files if path.is_relative_to(REPOSITORY / source))


def bootstrap(suite, product):
    options = ["--mode=root", "--variant=minbase", f"--keyring={debian.KEYRING}"]
    options += ['--aptopt=APT::Sandbox::User "root"', "--skip=check/signed-by"]
    options += [f"--dpkgopt=path-exclude=/usr/share/{each}/*" for each in ("doc", "man", "locale")]
    tools.run_contained(["mmdebstrap", *options, suite, product / "tree"])
    for name in ("resolv.conf", "hosts"):
        (product / "tree/etc" / name).write_text("")
    pack(product)


def run_step(below, copies, command, variables, product):
    for name in ("tree", "work", "root"):
        (product / name).mkdir()
    for target, source in copies.items():
        (product / "tree" / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, product / "tree" / target)
    lower = ":".join(str(layer / "tree") for layer in reversed(below))
    trust = package_tools.pip_trust() or ssl.get_default_verify_paths().cafile
    variables = variables | package_tools.pip_variables() | {"PIP_CERT": "/run/trust.pem"}
    variables |= npm_variables("/run/trust.pem")
    script = ["sh", "-ec", f'cd "$0"{IN_CHROOT}', product, lower, trust, command]
    tools.run_contained(script, variables)
    pack(product)


def pack(product):
    def mark_deletion(member):
        status = (product / "tree" / member.name).lstat()
        if stat.S_ISCHR(status.st_mode) and not status.st_rdev:  # As overlayfs records one.
            directory, name = os.path.split(member.name)
            member.name, member.type = f"{directory}/.wh.{name}", tarfile.REGTYPE
            member.linkname = ""
            archive.addfile(member)
            return None
        return member

    with tarfile.open(product / "layer.tar", "w") as archive:
        archive.add(product / "tree", ".", filter=mark_deletion)
    with (product / "layer.tar").open("rb") as file:
        (product / "digest").write_text(hashlib.file_digest(file, "sha256").hexdigest())


def build():
    """Return the layers' directories and the image's settings."""
    layers, copies, settings = [], {}, {}
    variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}

    def add_layer(inputs, make):
        key = content_key(*(each.name for each in layers), *inputs)
        doing = f"Building layer {len(layers) + 1} of the container image"
        layers.append(cached(CACHE, f"test-image-{len(layers)}", key, doing, make))

    for word, rest in instructions():
        match word:
            case "FROM":
                add_layer([rest], partial(bootstrap, SUITES[rest]))
            case "COPY":
                *sources, directory = rest.split()
                for path in (path for source in sources for path in context(source)):
                    copies[directory.lstrip("/") + str(path.relative_to(REPOSITORY))] = path
            case "RUN":
                inputs = [rest, repr(variables), *copies, *map(Path.read_bytes, copies.values())]
                add_layer(inputs, partial(run_step, layers, copies, rest, variables))
                copies = {}
            case "ENV":
                variables.update([rest.split("=", 1)])
            case "USER":
                settings["User"] = rest
            case "ENTRYPOINT":
                settings["Entrypoint"] = json.loads(rest)
            case _:
                raise AssertionError(f"the tests' builder does not know {word}")
    assert not copies, "the tests' builder needs a RUN after the last COPY"
    return layers, settings | {"Env": [f"{name}={value}" for name, value in variables.items()]}


def save(directory):
    """Write what `docker save` would, with links for the layers. It includes a pause image."""
    layers, settings = build()
    directory.mkdir()
    digests = [(layer / "digest").read_text() for layer in layers]
    for layer, digest in zip(layers, digests, strict=True):
        (directory / f"{digest}.tar").symlink_to(layer / "layer.tar")

    def describe(file, names, settings, digests):
        content = {"architecture": architecture().debian_name, "os": "linux", "config": settings}
        content["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{each}" for each in digests]}
        (directory / file).write_text(json.dumps(content))
        return {"Config": file, "RepoTags": names, "Layers": [f"{each}.tar" for each in digests]}

    manifest = [
        describe("image.json", [f"{NAME}:{tag}" for tag in TAGS], settings, digests),
        describe("pause.json", [PAUSE], {"Cmd": ["/bin/sleep", "infinity"]}, digests[:1]),
    ]
    (directory / "manifest.json").write_text(json.dumps(manifest))
