"""Connections to a server's API workers, one by one."""

import contextlib
import http.client
import json
from pathlib import Path

from tests.support.waiting import eventually


class Line:
    """One kept-alive connection, and so one worker."""

    def __init__(self, server):
        self._server, self._http = server, http.client.HTTPConnection(f"api.{server.domain}")
        self._http.sock = server.tls_socket()
        self.close = self._http.close

    def __call__(self, method, path, body=None, key=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["X-API-Key"] = key or self._server.api_key
        self._http.request(method, path, body and json.dumps(body), headers)
        reply = self._http.getresponse()
        text = reply.read().decode()
        return reply.status, json.loads(text) if text[:1] in ("{", "[") else text

    def worker(self):
        port = self._http.sock.getsockname()[1]
        rows = map(str.split, Path("/proc/thread-self/net/tcp").read_text().splitlines())
        (inode,) = (row[9] for row in rows if row[2].endswith(f":{port:04X}") and row[3] == "01")
        pids = self._server.children("api_process")
        return next(pid for pid in pids if f"socket:[{inode}]" in self._server.descriptors(pid))


@contextlib.contextmanager
def line_to_each_worker(server):
    """Yield a connection to each worker, in the order in which they were started."""
    pids, found = server.children("api_process"), {}

    def add_one():
        line = stack.enter_context(contextlib.closing(Line(server)))
        found[line.worker()] = line
        return len(found) == len(pids)

    with contextlib.ExitStack() as stack:
        eventually(add_one, interval=0)
        yield [found[pid] for pid in pids]
