"""Ways for root in a guest to use the network. What they return never proves a refusal."""

import textwrap
from typing import Any

from e2b import ALL_TRAFFIC, CommandHandle, Sandbox

CANARY = "canary-7f3a9c1e5b"
# These only end what would hang, and are long enough for a guest that is emulated twice over.
WAIT_S, COMMAND_S = 120, 1200


def only(*allowed: str, **more: object) -> Any:
    """Return the network options that allow nothing else."""
    return {"allow_out": list(allowed), "deny_out": [ALL_TRAFFIC], **more}


def injecting(value: str, *hosts: str) -> dict[str, object]:
    return {host: [{"transform": {"headers": {"X-Key": value}}}] for host in hosts}


def guest(network: Any = None, template: str | None = None, **options: Any) -> Sandbox:
    return Sandbox.create(
        template, network=network, timeout=3600, request_timeout=COMMAND_S, **options
    )


def root(sandbox: Sandbox, command: str) -> str:
    """Return all that the command prints, whether or not it succeeds."""
    result = sandbox.commands.run(f"{{ {command}\n}} 2>&1; :", user="root", timeout=COMMAND_S)
    return result.stdout.strip()


def start(sandbox: Sandbox, command: str) -> CommandHandle:
    return sandbox.commands.run(command, user="root", background=True, timeout=0)


def python(sandbox: Sandbox, source: str) -> str:
    """Return a command that runs `source`."""
    sandbox.files.write("/tmp/attempt.py", textwrap.dedent(source))
    return "python3 -SI /tmp/attempt.py"


def curl(sandbox: Sandbox, arguments: str) -> str:
    return root(sandbox, f"curl -sS --max-time {WAIT_S} {arguments}")


def send(
    sandbox: Sandbox, address: str, port: int, *payloads: bytes, sni: str | None = None
) -> list[str]:
    """Send each payload on a connection of its own, in TLS with `sni`. Return the replies."""
    target = f"OPENSSL:{address}:{port},verify=0,snihost={sni}" if sni else f"TCP:{address}:{port}"
    return _feed(sandbox, f"socat -t {WAIT_S} - {target},shut-none", payloads)


def send_http2(sandbox: Sandbox, address: str, sni: str, *payloads: bytes) -> list[str]:
    """Like `send`, after agreeing on HTTP/2. The replies keep only their printable bytes."""
    client = f"openssl s_client -quiet -alpn h2 -no-CAfile -servername {sni} {address}:443"
    return _feed(sandbox, f"(timeout {WAIT_S} {client} | tr -cd ' -~')", payloads)


def _feed(sandbox: Sandbox, client: str, payloads: tuple[bytes, ...]) -> list[str]:
    paths = [f"/tmp/payload{n}" for n in range(len(payloads))]
    sandbox.files.write_files(
        [{"path": path, "data": each} for path, each in zip(paths, payloads, strict=True)]
    )
    said = root(sandbox, "; ".join(f"{client} < {path}; echo =====" for path in paths))
    return [each.strip() for each in said.split("=====")[:-1]]
