"""The host's filter, with an upstream proxy on the host's own loopback."""

import socket
import subprocess

from engine.config import EgressConfig
from engine.egress import site
from engine.egress.supervisor import Gateway
from engine.egress.upstream import make_upstream_proxy

UID = 61234


def gateway_reaches(address, port):
    command = ["bash", "-c", f": < /dev/tcp/{address}/{port}"]
    return subprocess.run(command, user=UID, cwd="/", capture_output=True).returncode == 0


async def test_only_the_proxys_port_is_opened_and_stays_open_when_it_moves(workspace, monkeypatch):
    with socket.create_server(("", 0)) as proxy, socket.create_server(("", 0)) as other:
        port = proxy.getsockname()[1]
        config = EgressConfig(proxy=make_upstream_proxy(f"http://proxy.test:{port}"))
        gateway = Gateway(config, [], "proxy-filter-test", UID)
        try:
            for found in (["127.0.0.1"], ["127.0.0.2"], []):
                monkeypatch.setattr(site, "resolve_on_host", lambda _, found=found: found)
                await gateway._resolve_proxy()
                await gateway._survey()
            assert gateway.site.proxy_addresses == ["127.0.0.2"]
            assert [gateway_reaches(f"127.0.0.{n}", port) for n in (1, 2, 3)] == [True, True, False]
            assert not gateway_reaches("127.0.0.2", other.getsockname()[1])
        finally:
            gateway._filter.remove()
