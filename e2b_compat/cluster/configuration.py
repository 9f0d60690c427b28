"""Turns the operator's settings into a cluster's configuration."""

import os
import socket
import urllib.parse
from pathlib import Path

from e2b_compat.settings import Settings, UsageError, flag
from engine.cluster import ENDPOINT_VARIABLES, ClusterConfig, NodeConfig, own_address

_MIN_KEY_CHARS = 32


def cluster_config(settings: Settings) -> ClusterConfig:
    database, store, key_path = settings.database, settings.object_store, settings.cluster_key
    if not (database and store and key_path):
        names = ("database", "object_store", "cluster_key")
        missing = ", ".join(flag(name) for name in names if not getattr(settings, name))
        raise UsageError(f"a cluster needs {missing}; see docs/cluster.md")
    try:
        key = Path(key_path).read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise UsageError(f"cannot read the cluster key {key_path}: {error.strerror}") from None
    if len(key) < _MIN_KEY_CHARS:
        raise UsageError(
            f"{key_path} must hold at least {_MIN_KEY_CHARS} random characters, such as "
            "`openssl rand -hex 32` prints"
        )
    return ClusterConfig(database, store, key.encode(), settings.lease_s)


def node_config(settings: Settings, cluster: ClusterConfig, bound: tuple[str, int]) -> NodeConfig:
    host, port = bound
    if settings.node_address:
        address = _ip_address(settings, settings.node_address)
    else:
        address = own_address(cluster) if host in ("0.0.0.0", "::") else host
    urls = [f"https://api.{public_domain(settings)}"]
    urls += filter(None, map(os.environ.get, ENDPOINT_VARIABLES))
    if api_server := os.environ.get("KUBERNETES_SERVICE_HOST"):
        urls.append(f"https://{api_server}:{os.environ.get('KUBERNETES_SERVICE_PORT', 443)}")
    services = tuple(filter(None, map(_host_and_port, urls)))
    name = settings.node_name or socket.gethostname()
    return NodeConfig(name, address, port, settings.durable_pauses, services)


def public_domain(settings: Settings) -> str:
    return settings.public_domain(settings.address[1])


def _ip_address(settings: Settings, name: str) -> str:
    """Every node's packet filter is given this address, so a name must not stand in for it."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        expected = "an IP address, or a name that has one"
        raise settings.mistake("node_address", expected, name) from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def _host_and_port(url: str) -> tuple[str, int] | None:
    try:
        parts = urllib.parse.urlsplit(url)
        port = parts.port or (80 if parts.scheme == "http" else 443)
    except ValueError:  # An IPv6 address, which no guest can reach.
        return None
    return (parts.hostname, port) if parts.hostname else None
