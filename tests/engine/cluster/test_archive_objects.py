import asyncio
import os
import socket

import pytest

from engine.cluster.archive import objects, open_objects
from engine.errors import HostError, Unavailable


@pytest.fixture
def bucket_at(monkeypatch):
    def open_at(port):
        for name in [each for each in os.environ if each.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        return open_objects("s3://bucket/a/prefix/")

    monkeypatch.setattr(objects, "_PATIENCE_S", 0.01)
    return open_at


@pytest.mark.parametrize("url", ["", "relative", "s3://", "s3://key:secret@b", "file://host/a"])
def test_a_wrong_url_is_explained(url):
    with pytest.raises(HostError, match="must be s3://BUCKET"):
        open_objects(url)


async def test_a_directory_keeps_its_owner_and_bounds_what_is_read(tmp_path):
    root = tmp_path / "a b"
    root.mkdir(mode=0o750)
    os.chown(root, 1234, 1234)
    store = open_objects(root.as_uri())
    await store.put("x/y/z", b"four")
    assert (root / "x/y").stat().st_uid == 1234
    assert await store.get("x/y/z", 4) == b"four"
    assert await store.get("x/none", 4) is None
    with pytest.raises(ValueError, match="too large"):
        await store.get("x/y/z", 3)


async def test_a_server_that_refuses_or_never_answers_is_an_outage(bucket_at, monkeypatch):
    monkeypatch.setattr(objects, "_PROBE_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        store = bucket_at(silent.getsockname()[1])
        with pytest.raises(Unavailable, match="does not answer"):
            await store.put("key", b"content")
    with pytest.raises(Unavailable, match="object store is unavailable"):
        await store.get("key", 1)


async def test_a_slow_transfer_goes_on_while_the_server_answers(bucket_at):
    probes = asyncio.Queue()

    async def serve(reader, writer):
        request, status = await reader.readuntil(b"\r\n\r\n"), b"404 Not Found"
        if request.startswith(b"PUT /bucket/a/prefix/key "):
            await reader.readexactly(len(b"content"))
            for _ in range(5):
                await probes.get()
            status = b'200 OK\r\nETag: "1"'
        probes.put_nowait(request)
        writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        await bucket_at(server.sockets[0].getsockname()[1]).put("key", b"content")
