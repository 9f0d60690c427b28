"""The red team's simulated internet, with files to serve and a resolver that can fail."""

import threading

import dns.flags
import dns.message
import dns.rcode

from e2b_compat.redteam.internet import origin, world
from e2b_compat.redteam.internet.sites import ALLOWED, API, CDN, DEAD, FORBIDDEN, HOST, RESOLVER
from e2b_compat.redteam.internet.world import PUBLIC_CA, ip

__all__ = ["ALLOWED", "API", "CDN", "DEAD", "FORBIDDEN", "HOST", "PUBLIC_CA", "RESOLVER", "ip"]


class Origin(origin.Origin):
    def answer(self, path):
        internet = self.record
        if path in internet.files and "/manifests/" in path:
            kind = "application/vnd.oci.image.manifest.v1+json"
            self.reply(internet.files[path], **{"Content-Type": kind})
        elif path in internet.files:
            self.reply(internet.files[path])
        elif path in internet.redirects:
            self.reply(b"", 307, Location=internet.redirects[path])
        elif path == "/stall":
            internet.released.wait(600)
            self.reply(b"")
        elif path.startswith("/zeros/"):
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (int(path[7:]) * 2**20)
            )
            for _ in range(int(path[7:])):
                self.wfile.write(bytes(2**20))
        else:
            super().answer(path)

    def greet(self):
        super().greet(404 if self.record.files else 200)


class Internet(world.Internet):
    origin = Origin
    released = threading.Event()

    def reset(self):
        super().reset()
        self.files, self.redirects, self.resolver_mood = {}, {}, None
        self.own_servers = {}  # By address, a function that takes the connections to port 80 or 443.
        self.released.set()
        self.released = threading.Event()  # Requests for /stall wait for this.

    def __enter__(self):
        super().__enter__()
        self.callback(lambda: self.released.set())
        return self

    def _serve_http(self, peer):
        self.own_servers.get(peer.getsockname()[0], super()._serve_http)(peer)

    def resolve(self, query, *, over_udp):
        reply = dns.message.make_response(query)
        if self.resolver_mood == "silent":
            return None
        if self.resolver_mood == "truncating" and over_udp:
            reply.flags |= dns.flags.TC
        elif self.resolver_mood == "failing":
            reply.set_rcode(dns.rcode.SERVFAIL)
        else:
            return super().resolve(query, over_udp=over_udp)
        return reply
