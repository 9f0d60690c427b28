"""grpcio in a guest, through an allow list, to a real gRPC server."""

import socket

from e2b import Secret

from e2b_compat.redteam.internet.proxies import relay
from tests.support import assets, grpc_echo
from tests.support.egress import CANARY, guest, injecting, only
from tests.support.guest import run_python, sh

CLIENT = """
    import grpc, queue
    channel = grpc.secure_channel("grpc.test", grpc.ssl_channel_credentials())
    print(channel.unary_unary("/Echo/Once")(b"once ", wait_for_ready=True, timeout=240).decode())
    outbox = queue.Queue()
    call = channel.stream_stream("/Echo/Chat")(iter(outbox.get, None))
    for message in (b"one ", b"two "):
        outbox.put(message)
        print(next(call).decode())
    outbox.put(None)
    print(list(call), call.code().name, dict(call.trailing_metadata())["x-said"])
"""


def test_grpcio_streams_both_ways_with_a_key_that_it_cannot_read(internet, workspace):
    def forward(peer):
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(str(path))
            relay(peer, server)

    rules = injecting(Secret.fill(Secret.create("key", CANARY)), "grpc.test")
    sandbox, path = guest(only("grpc.test", rules=rules)), workspace / "grpc.sock"
    sandbox.files.write("grpcio.tar", assets.guests_grpcio().read_bytes())
    sh(sandbox, "tar -xf grpcio.tar")
    internet.zone["grpc.test"], internet.own_servers["93.184.1.70"] = ["93.184.1.70"], forward
    with grpc_echo.serving("grpc.test", f"unix:{path}") as (service, _):
        said = run_python(sandbox, CLIENT, background=False, timeout=300).stdout
    mask = "*" * len(CANARY)
    assert said.splitlines() == [f"once {mask}", f"one {mask}", f"two {mask}", f"[] OK {mask}"]
    assert service.keys == [CANARY] * 3
