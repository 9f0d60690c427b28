"""Serve a page and a WebSocket from a sandbox, and reach both through `get_host`.

Run it with: sudo e2b-compat run -- python examples/websocket_server.py
The client needs `pip install websockets`. The server in the sandbox needs only Python.
"""

import time
import urllib.error
import urllib.request

from e2b import Sandbox
from websockets.sync.client import connect

SERVER = r"""
import base64, hashlib, http.server

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        key = self.headers["Sec-WebSocket-Key"]
        if not key:
            self.send_response(200)
            self.send_header("Content-Length", "13")
            self.end_headers()
            self.wfile.write(b"A plain page\n")
            return
        accept = hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(accept).decode())
        self.end_headers()
        self.close_connection = True
        self.wfile.write(b"\x81\x07welcome")
        while head := self.rfile.read(2):  # Echo each frame, without its mask.
            short = head[1] & 127
            extended = self.rfile.read({126: 2, 127: 8}.get(short, 0))
            mask = self.rfile.read(4)
            data = self.rfile.read(int.from_bytes(extended) or short)
            data = bytes(byte ^ mask[index % 4] for index, byte in enumerate(data))
            self.wfile.write(bytes([head[0], short]) + extended + data)
            if head[0] == 0x88:
                break

http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def fetch_when_up(url: str) -> str:
    for _ in range(30):
        try:
            return urllib.request.urlopen(url).read().decode()
        except urllib.error.HTTPError:  # 502, until the port is open.
            time.sleep(0.2)
    raise TimeoutError(url)


if __name__ == "__main__":
    with Sandbox.create() as sandbox:
        sandbox.files.write("server.py", SERVER)
        sandbox.commands.run("python3 server.py", background=True, timeout=0)
        host = sandbox.get_host(8000)
        print(fetch_when_up(f"https://{host}/"), end="")

        with connect(f"wss://{host}/") as websocket:
            print("The server says:", websocket.recv())
            websocket.send("hello")
            print("It echoes:", websocket.recv())
