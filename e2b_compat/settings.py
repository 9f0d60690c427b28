"""The server's settings. A flag beats its variable, which beats its key in the TOML file."""

import argparse
import difflib
import ipaddress
import os
import re
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

DEFAULT_CONFIG = Path("/etc/e2b-compat.toml")
BUILT_IN_TEMPLATES = ("base", "code-interpreter-v1")
_PREFIX = "E2B_COMPAT_"
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_Path = Annotated[str, Meta(min_length=1, pattern="^[^\0]*$")]
_Mirror = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9.-]+(:[0-9]{1,5})?(/[a-z0-9._-]+)*\Z")]


class UsageError(Exception):
    """Something that the operator can put right; shown as one line."""


class Settings(msgspec.Struct, frozen=True):
    data_dir: Annotated[_Path, Meta(description="where everything is kept")] = "/var/lib/e2b-compat"
    listen: Annotated[str, Meta(description="HOST:PORT to serve on")] = "localhost:8443"
    domain: Annotated[
        str, Meta(description="what clients set E2B_DOMAIN to; without a port, that of --listen")
    ] = "e2b.localhost"
    vmm: Annotated[
        Literal["auto", "firecracker", "qemu"], Meta(description="auto, firecracker or qemu")
    ] = "auto"
    tls_cert: Annotated[_Path | None, Meta(description="your own certificate for *.DOMAIN")] = None
    tls_key: Annotated[_Path | None, Meta(description="its private key")] = None
    kernel: Annotated[_Path | None, Meta(description="a guest kernel in place of Debian's")] = None
    firecracker_dir: Annotated[
        _Path | None, Meta(description="holds firecracker and jailer, which are otherwise fetched")
    ] = None
    cache_dir: Annotated[
        _Path | None, Meta(description="for built images, if not DATA_DIR/cache")
    ] = None
    max_sandboxes: Annotated[int, Meta(ge=1, description="how many may run at once")] = 1000
    memory_overcommit: Annotated[
        float, Meta(gt=0, le=100, description="guests' total memory, as a multiple of the host's")
    ] = 1.0
    store_size_mib: Annotated[
        Annotated[int, Meta(ge=2048, le=2**32)] | None,
        Meta(description="of the XFS image when it is first made, if not 90 percent of free space"),
    ] = None
    store_reserve_mib: Annotated[
        int, Meta(ge=256, le=2**32, description="kept free for pauses, and for light writers")
    ] = 4096
    disk_mib_per_s: Annotated[
        int, Meta(ge=0, le=2**20, description="each sandbox's disk throughput; 0 is no limit")
    ] = 1024
    disk_iops: Annotated[
        int, Meta(ge=0, le=10**8, description="each sandbox's disk operations; 0 is no limit")
    ] = 50_000
    network_mib_per_s: Annotated[
        int, Meta(ge=0, le=8192, description="each sandbox's traffic, each way; 0 is no limit")
    ] = 1024
    boot_timeout_s: Annotated[
        float, Meta(gt=0, le=86400, description="for a guest to boot from its disk")
    ] = 180
    restore_timeout_s: Annotated[
        float, Meta(gt=0, le=86400, description="for a guest to answer after a restore")
    ] = 45
    templates: Annotated[
        list[Literal["base", "code-interpreter-v1"]],
        Meta(description="built-in templates to build, and for `run` to wait for (default: all)"),
    ] = msgspec.field(default_factory=lambda: list(BUILT_IN_TEMPLATES))  # type: ignore[arg-type]
    log_format: Annotated[Literal["text", "json"], Meta(description="text or json")] = "text"
    pool_size: Annotated[
        int, Meta(ge=0, le=1000, description="sandboxes kept ready for each template in use")
    ] = 2
    build_cache_mib: Annotated[
        int, Meta(ge=0, le=2**32, description="for templates' cached steps and uploads")
    ] = 20480
    registry_mirror: Annotated[
        _Mirror | None, Meta(description="HOST[:PORT][/PATH] to try before Docker Hub")
    ] = None
    egress_allow: Annotated[
        list[str], Meta(description="private networks that sandboxes may reach: CIDR[:PORT],...")
    ] = []
    egress_block: Annotated[
        list[str], Meta(description="more networks that none may reach, such as a NAT address")
    ] = []
    egress_passthrough: Annotated[
        list[str], Meta(description="allowed names whose TLS is not intercepted; weaker")
    ] = []
    egress_resolvers: Annotated[
        list[str], Meta(description="DNS servers for sandboxes, if not the host's")
    ] = []

    @property
    def data_path(self) -> Path:
        return Path(self.data_dir).resolve()

    @property
    def address(self) -> tuple[str, int]:
        match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", self.listen, re.ASCII)
        if not match or int(match[3]) > 65535:
            raise UsageError(f"listen must be HOST:PORT, such as 0.0.0.0:443, not {self.listen!r}")
        return match[1] or match[2], int(match[3])

    @property
    def loopback_only(self) -> bool:
        try:
            return ipaddress.ip_address(self.address[0]).is_loopback
        except ValueError:
            return self.address[0] == "localhost"

    def public_domain(self, bound_port: int) -> str:
        match = re.fullmatch(rf"({_LABEL}(?:\.{_LABEL})+)(?::([0-9]{{1,5}}))?", self.domain.lower())
        if not match or match[1].rpartition(".")[2].isdigit() or int(match[2] or 0) > 65535:
            raise UsageError(
                f"domain must be a name such as sandbox.example.com, not {self.domain!r}"
            )
        port = int(match[2] or bound_port)
        return match[1] if port == 443 else f"{match[1]}:{port}"


_TYPES = typing.get_type_hints(Settings, include_extras=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, *only: str) -> None:
    group = parser.add_argument_group(f"settings (also {_PREFIX}<FLAG>, or a key in the TOML file)")
    group.add_argument("--config", help=f"the TOML file (default: {DEFAULT_CONFIG})")
    for field in msgspec.structs.fields(Settings):
        if only and field.name not in only:
            continue
        text = typing.get_args(_TYPES[field.name])[-1].description
        group.add_argument(
            flag(field.name),
            help=f"{text} (default: {field.default})"
            if isinstance(field.default, str | int | float)
            else text,
        )


def load_settings(
    flags: Mapping[str, object], environment: Mapping[str, str] = os.environ
) -> Settings:
    named = flags.get("config") or environment.get(f"{_PREFIX}CONFIG")
    values = (
        _read_file(Path(str(named or DEFAULT_CONFIG))) if named or DEFAULT_CONFIG.exists() else {}
    )
    for name in _TYPES:
        variable = _PREFIX + name.upper()
        if flags.get(name) is not None:
            values[name] = _convert(name, flags[name], flag(name), strict=False)
        elif environment.get(variable):
            values[name] = _convert(name, environment[variable], variable, strict=False)
    settings = msgspec.convert(values, Settings)
    settings.public_domain(settings.address[1])
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise UsageError("--tls-cert and --tls-key go together")
    return settings


def _read_file(path: Path) -> dict[str, object]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    values = {}
    for key, value in table.items():
        found = re.search(rf"""^[ \t\["']*{re.escape(key)}\b""", text, re.MULTILINE)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        name, place = key.replace("-", "_"), f"{path}, line {line}: {key!r}"
        if name not in _TYPES:
            close = difflib.get_close_matches(name.lower(), _TYPES, 1)
            raise UsageError(f"{place} is not a setting" + (f"; try {close[0]}" if close else ""))
        if name in values:
            raise UsageError(f"{place} is set twice")
        values[name] = _convert(name, value, place, strict=True)
    return values


def _convert(name: str, value: object, place: str, *, strict: bool) -> object:
    if isinstance(value, str) and not strict and name.startswith(("egress_", "templates")):
        value = value.replace(",", " ").split()
    try:
        return msgspec.convert(value, _TYPES[name], strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = "use HOST[:PORT][/PATH], with no scheme" if name == "registry_mirror" else error
        raise UsageError(f"{place}: {problem}") from None
