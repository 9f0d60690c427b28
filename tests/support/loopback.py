"""A web server on loopback, whose answers a test gives."""

import contextlib
import http.server
import threading


@contextlib.contextmanager
def serving(answer, tls=None):
    """Yield the port. `answer` takes a GET's path, and returns the status, type and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, kind, body = answer(self.path)
            with contextlib.suppress(OSError):  # A client may have seen enough.
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
