"""Ways for root in a guest to use the network. What they return is never the oracle for a denial."""

from e2b import ALL_TRAFFIC, Sandbox

from tests.support.guest import sh
from tests.support.waiting import PATIENCE

CANARY = "canary-7f3a9c1e5b"


def only(*allowed, **more):
    return {"allow_out": list(allowed), "deny_out": [ALL_TRAFFIC], **more}


def injecting(value, *hosts):
    return {host: [{"transform": {"headers": {"X-Key": value}}}] for host in hosts}


def guest(network=None, **options):
    return Sandbox.create(network=network, timeout=3600, request_timeout=60 * PATIENCE, **options)


def root(sandbox, command):
    return sh(sandbox, f"{{ {command}\n}} 2>&1; :", user="root")


def curl(sandbox, arguments):
    return root(sandbox, f"curl -sS --max-time {40 * PATIENCE} {arguments}")


def get(host, path="/", *headers, last=True):
    lines = [
        f"GET {path} HTTP/1.1",
        f"Host: {host}",
        *headers,
        *(["Connection: close"] if last else []),
    ]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def send(sandbox, address, port, *payloads, sni=None):
    """Send each payload on a connection of its own, in TLS if `sni` is given. Return the replies."""
    target = f"OPENSSL:{address}:{port},verify=0,snihost={sni}" if sni else f"TCP:{address}:{port}"
    sandbox.files.write_files(
        [{"path": f"/tmp/payload{n}", "data": each} for n, each in enumerate(payloads)]
    )
    commands = (
        f"socat -t {15 * PATIENCE} - {target},shut-none < /tmp/payload{n}; echo ====="
        for n in range(len(payloads))
    )
    return [each.strip() for each in root(sandbox, "; ".join(commands)).split("=====")[:-1]]
