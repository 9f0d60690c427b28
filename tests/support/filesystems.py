"""Small real filesystems, for tests that fill one or need another kind."""

import contextlib
import subprocess


def mount_new(directory, kind, size_mib, *options):
    """Its image lies beside `directory`. The caller unmounts it."""
    directory.mkdir(parents=True)
    image = directory.with_suffix(".img")
    with image.open("wb") as file:
        file.truncate(size_mib * 2**20)
    none_for_root = ["-m0"] if kind == "ext4" else []
    subprocess.run([f"mkfs.{kind}", "-q", *none_for_root, image], check=True)
    subprocess.run(["mount", "-o", ",".join(["loop", *options]), image, directory], check=True)


@contextlib.contextmanager
def mounted(directory, kind, size_mib, *options):
    mount_new(directory, kind, size_mib, *options)
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--recursive", "--lazy", directory], check=True)
        directory.with_suffix(".img").unlink()
