"""What a build is asked to do."""

import re
from typing import NamedTuple

import msgspec

from engine.errors import InvalidRequest
from engine.templates.builds.expansion import MAX_VARIABLE_BYTES as MAX_VARIABLE_BYTES
from engine.templates.builds.expansion import Expander as Expander
from engine.templates.builds.expansion import expand as expand
from envd.build_tasks import AwsKeys, Password

DOCKER_HUB = "docker.io"
MAX_VARIABLES_BYTES = 512 * 1024
REGISTRY = r"[a-zA-Z0-9](?:[a-zA-Z0-9.-]*[a-zA-Z0-9])?(?::[0-9]{1,5})?"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"({_COMPONENT}(?:/{_COMPONENT})*)(:\w[\w.-]{{0,127}})?(@sha256:[0-9a-f]{{64}})?", re.ASCII
)
_MAX_IMAGE_CHARS = 500


class ImageName(NamedTuple):
    registry: str
    repository: str
    version: str  # `:tag` or `@digest`.

    @classmethod
    def parse(cls, text: str) -> "ImageName":
        """Parse an image's name as Docker does."""
        registry, slash, rest = text.partition("/")
        if not (slash and (registry == "localhost" or "." in registry or ":" in registry)):
            registry, rest = DOCKER_HUB, text
        match = _IMAGE.fullmatch(rest) if len(text) <= _MAX_IMAGE_CHARS else None
        if not match or not re.fullmatch(REGISTRY, registry):
            raise InvalidRequest(
                f"invalid image name {text[:200]!r}: use [registry/]name[:tag][@sha256:digest], "
                "with the name in lower case"
            )
        registry, repository = registry.lower(), match[1]
        if registry in (DOCKER_HUB, "index.docker.io", "registry-1.docker.io"):
            registry = DOCKER_HUB
            repository = repository if "/" in repository else f"library/{repository}"
        return cls(registry, repository, match[3] or match[2] or ":latest")

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{self.version}"


class Image(msgspec.Struct, frozen=True):
    """An image to pull. `setup` runs as root once it is unpacked and has the account `user`."""

    name: ImageName
    login: Password | AwsKeys | None
    user: str
    setup: str


class Run(msgspec.Struct, tag=True, frozen=True):
    command: str
    user: str = ""


class CopyFiles(msgspec.Struct, tag=True, frozen=True):
    upload: str  # The label that the client gave its archive.
    source: str
    destination: str
    owner: str = ""
    mode: int | None = None


class SetVariables(msgspec.Struct, tag=True, frozen=True):
    pairs: list[tuple[str, str]]


class SetWorkdir(msgspec.Struct, tag=True, frozen=True):
    path: str


class SetUser(msgspec.Struct, tag=True, frozen=True):
    name: str


Action = Run | CopyFiles | SetVariables | SetWorkdir | SetUser


class Step(NamedTuple):
    action: Action
    title: str
    force: bool = False  # From here on, nothing is taken from the cache.


class BuildPlan(NamedTuple):
    base: Image | str  # A string is the name of a template.
    steps: list[Step]
    force: bool = False
    start: str = ""
    ready: str = ""
    ending: str = ""  # Run as root after the steps, if they or the base made a new disk.


def checked_variables(variables: dict[str, str], what: str) -> dict[str, str]:
    total = 0
    for name, value in variables.items():
        size = len((name + value).encode())
        total += size
        if not name or "=" in name or "\0" in name + value:
            raise InvalidRequest(
                f"{what}: {name[:100]!r} has an empty name, '=' in its name, or a NUL"
            )
        if size > MAX_VARIABLE_BYTES:
            raise InvalidRequest(
                f"{what}: {name[:100]!r} is over the limit of {MAX_VARIABLE_BYTES} bytes"
            )
    if total > MAX_VARIABLES_BYTES:
        raise InvalidRequest(f"{what} is over the limit of {MAX_VARIABLES_BYTES} bytes")
    return variables
