"""Pulls an image and unpacks it onto the empty root disk."""

import contextlib
import os
import subprocess
from typing import IO

from envd.build_tasks import MAX_DOWNLOAD_BYTES, MAX_LAYERS, Pull
from envd.builder import Failed, say
from envd.builder.archives import Unpacker, remove
from envd.builder.description import Description
from envd.builder.registry import Registry, runtime_program

_BLOBS = "/.pulling"
_BARE_ROOT = "/run/bare-root"  # The root disk, without what is mounted on it.
_MOUNT_POINTS = ("/dev", "/proc", "/run", "/sys", "/.runtime")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZEROS = bytes(1024 * 1024)


def pull(task: Pull) -> dict[str, str]:
    """Download and unpack the image, and return its environment variables."""
    with Registry(task).open_image() as (image, download):
        _check(image, task.architecture)
        if not task.only_check:
            say(f"Downloading {image.size / 2**20:.1f} MiB of {image.digest}")
            download(_BLOBS)
    if not task.only_check:  # skopeo, which knows the password, has ended by now.
        remove("/etc/resolv.conf")
        _unpack([layer.path_in(_BLOBS) for layer in image.layers])
    pairs = (each.partition("=") for each in image.env or [])
    return {name: value for name, _, value in pairs if name}


def _check(image: Description, architecture: str) -> None:
    if (image.os, image.architecture) != ("linux", architecture):
        raise Failed(
            f"wrong architecture: it is for {image.os}/{image.architecture}, "
            f"and this server runs linux/{architecture}"
        )
    if len(image.layers) > MAX_LAYERS:
        raise Failed(f"its {len(image.layers)} layers are over the limit of {MAX_LAYERS}")
    if image.size > MAX_DOWNLOAD_BYTES:
        raise Failed(
            f"its {image.size} bytes are over the limit of {MAX_DOWNLOAD_BYTES // 2**30} GiB"
        )


def _unpack(paths: list[str]) -> None:
    os.mkdir(_BARE_ROOT)
    subprocess.run(["/.runtime/bin/mount", "--bind", "/", _BARE_ROOT], check=True)
    unpacker = Unpacker(_BARE_ROOT, layered=True, reserved=_MOUNT_POINTS)
    with contextlib.ExitStack() as stack:
        blobs = [stack.enter_context(open(path, "r+b")) for path in paths]
        remove(_BLOBS)
        # Start every decompressor before unpacking. Afterwards the image could make the loader run
        # its code in them, and this VM has seen the registry's password.
        tools = [_decompressor(blob) for blob in blobs]
        for number, (blob, tool) in enumerate(zip(blobs, tools, strict=True), 1):
            say(f"Unpacking layer {number} of {len(blobs)}")
            try:
                unpacker.unpack(tool.stdout if tool and tool.stdout else blob)
                if tool and tool.wait():
                    raise Failed("the archive is damaged: zstd cannot read it")
            except Failed as failure:
                raise Failed(f"layer {number}: {failure}") from None
        for blob in blobs:
            _blank(blob)


def _decompressor(blob: IO[bytes]) -> subprocess.Popen[bytes] | None:
    if os.pread(blob.fileno(), 4, 0) != _ZSTD_MAGIC:
        return None
    return subprocess.Popen([*runtime_program("zstd"), "-dcq"], stdin=blob, stdout=subprocess.PIPE)


def _blank(blob: IO[bytes]) -> None:
    """Overwrite a downloaded layer with zeros, so that the host does not store its blocks.

    The host cannot tell a deleted file's blocks from used ones, but it stores no zeros.
    """
    size = os.fstat(blob.fileno()).st_size
    for offset in range(0, size, len(_ZEROS)):
        os.pwrite(blob.fileno(), _ZEROS[: size - offset], offset)
    os.fsync(blob.fileno())
