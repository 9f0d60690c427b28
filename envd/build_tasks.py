"""The tasks that the host gives to `envd.builder`, and their outcome.

The task is the first line of the builder's input, and the outcome is all of its output. A build's
VM always has this release's runtime drive, so both sides are of the same release.
"""

import msgspec

PROGRAM = "/.runtime/bin/builder"
MAX_DOWNLOAD_BYTES = 8 * 2**30
MAX_LAYERS = 128
# These limits apply to all the layers of an image together, or to one upload.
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
    """Unpack an image onto the root disk. With `only_check`, only check that it can be fetched."""

    registry: str
    repository: str
    version: str  # `:tag` or `@digest`.
    architecture: str
    login: Password | AwsKeys | None
    hub_mirror: str | None
    trusted: str
    only_check: bool


class Copy(msgspec.Struct, tag=True, frozen=True):
    """Copy `source` out of the tar archive that follows the task on the builder's input."""

    source: str
    destination: str
    owner: str
    mode: int | None
    user: str
    workdir: str


class AddUser(msgspec.Struct, tag=True, frozen=True):
    """Add a user if there is none yet. `name` may be a uid; the outcome has the account's name."""

    name: str


class FillDisk(msgspec.Struct, tag=True, frozen=True):
    """Grow the root filesystem to the size of its disk."""

    size: int


Task = Pull | Copy | AddUser | FillDisk


class Outcome(msgspec.Struct, frozen=True):
    error: str | None = None
    variables: dict[str, str] = {}
    user: str = ""
