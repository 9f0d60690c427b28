"""A bare client of the console, which sends what its pages do."""

import json
import secrets

import httpx
from websockets.sync.client import connect

from tests.support.server import trusting
from tests.support.waiting import PATIENCE

WAIT_S = 120 * PATIENCE


class Client(httpx.Client):
    def __init__(self, domain, address=None):
        self.origin = f"https://console.{domain}"
        super().__init__(
            base_url=f"{self.origin}/api",
            headers={"Origin": self.origin},
            transport=httpx.HTTPTransport(verify=trusting(), local_address=address),
            timeout=WAIT_S,
            trust_env=False,
        )

    def sign_in(self, key):
        self.post("/session", json={"key": key}).raise_for_status()

    def terminal(self, sandbox, **options):
        path = f"/api/guests/{sandbox.sandbox_id}/terminal?shell={secrets.token_hex(4)}"
        cookie = "; ".join(map("=".join, self.cookies.items()))
        return connect(
            self.origin.replace("https", "wss") + path,
            **{"origin": self.origin, **options},
            additional_headers={"Cookie": cookie},
            ssl=trusting(),
            proxy=None,
            open_timeout=WAIT_S,
            ping_interval=None,
        )


def read_until(socket, wanted):
    seen = b""
    while wanted not in seen:
        if isinstance(message := socket.recv(WAIT_S), bytes):
            seen += message
            socket.send(json.dumps({"shown": len(message)}))
    return seen
