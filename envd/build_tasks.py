"""What the host asks of `envd.builder`. A build's VM always has this release's runtime drive.

The task is the first line of the builder's input, and its outcome is all of its output.
"""

import msgspec

PROGRAM = "/.runtime/bin/builder"
MAX_DOWNLOAD_BYTES = 8 * 2**30
MAX_LAYERS = 128
# Over all the layers of an image, or for one upload.
MAX_UNPACKED_BYTES = 24 * 2**30
MAX_ENTRIES = 1_000_000
MAX_DEPTH = 128


class Password(msgspec.Struct, tag=True, frozen=True):
    username: str
    password: str


class AwsKeys(msgspec.Struct, tag=True, frozen=True):
    key_id: str
    secret: str
    region: str


class Pull(msgspec.Struct, tag=True, frozen=True):
    """Make the root disk hold an image. With `only_check`, prove that it could be fetched."""

    registry: str
    repository: str
    version: str  # `:tag` or `@digest`.
    architecture: str
    login: Password | AwsKeys | None
    hub_mirror: str | None
    trusted: str
    only_check: bool


class Copy(msgspec.Struct, tag=True, frozen=True):
    """The rest of the input is a tar archive, which holds `source`."""

    source: str
    destination: str
    owner: str
    mode: int | None
    user: str
    workdir: str


class AddUser(msgspec.Struct, tag=True, frozen=True):
    """`name` may be a number. The outcome has the account's name."""

    name: str


class FillDisk(msgspec.Struct, tag=True, frozen=True):
    """Grow the root filesystem to the size of its disk."""

    size: int


Task = Pull | Copy | AddUser | FillDisk


class Outcome(msgspec.Struct, frozen=True):
    error: str | None = None
    variables: dict[str, str] = {}
    user: str = ""
