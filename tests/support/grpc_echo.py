"""A real gRPC service whose messages are plain bytes."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from engine.util import certificates
from tests.support.internet import PUBLIC_CA


class Echo:
    def __init__(self):
        self.keys, self.cancelled = [], threading.Event()

    def echo(self, message, context):
        key = dict(context.invocation_metadata()).get("x-key", "")
        self.keys.append(key)
        context.set_trailing_metadata([("x-said", key)])
        if message == b"fail":
            context.abort(grpc.StatusCode.NOT_FOUND, f"nothing for {key}")
        if message == b"compress":
            context.set_compression(grpc.Compression.Gzip)
            return key.encode() * 100
        return message + key.encode()

    def chat(self, messages, context):
        context.add_callback(self.cancelled.set)
        return (self.echo(message, context) for message in messages)


@contextlib.contextmanager
def serving(name, address):
    """Yield the service, and the port that it has on `address`."""
    service, pem = Echo(), certificates.issue_certificate(PUBLIC_CA, name, 9)
    methods = {
        "Once": grpc.unary_unary_rpc_method_handler(service.echo),
        "Chat": grpc.stream_stream_rpc_method_handler(service.chat),
    }
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("Echo", methods)]
    )
    port = server.add_secure_port(address, grpc.ssl_server_credentials([(pem, pem)]))
    server.start()
    service.stop = lambda: server.stop(None).wait()
    try:
        yield service, port
    finally:
        service.stop()
