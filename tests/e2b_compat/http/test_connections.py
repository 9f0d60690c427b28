"""Plain HTTP on the TLS port, and what a page sees of a handler that fails."""

import asyncio
import socket
import ssl

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.http import protocol
from e2b_compat.http.cors import open_to_pages
from e2b_compat.http.plaintext import MAX_HEAD_BYTES, Redirector
from e2b_compat.server import tls
from tests.support.strategies import split


def request(target=b"/", host=b"a.test:8443"):
    return b"GET %s HTTP/1.1\r\nHost: %s\r\n\r\n" % (target, host)


def answer(*pieces):
    redirector = Redirector()
    return next(filter(None, map(redirector.feed, [*filter(None, pieces), b""])))


@given(st.from_regex(rb"/[!-~]*", fullmatch=True), st.data())
def test_the_target_is_kept_however_the_request_is_split(target, data):
    lines = answer(*data.draw(split(request(target)))).split(b"\r\n")
    assert lines[:2] == [
        b"HTTP/1.1 307 Temporary Redirect",
        b"location: https://a.test:8443" + target,
    ]


odd_text = st.lists(
    st.sampled_from([b"\r", b"\n", b"\r\n ", b"x: y", b"a"]) | st.binary(max_size=3)
)


@given(odd_text.map(b"".join), odd_text.map(b"".join))
def test_no_request_adds_a_header_to_its_reply(target, host):
    head = answer(request(b"/" + target, b"a" + host)).partition(b"\r\n\r\n")[0]
    names = [line.partition(b":")[0] for line in head.splitlines()[1:]]
    assert names[0] in (b"location", b"content-type")
    assert names[1:] == [b"content-length", b"connection"]


@pytest.mark.parametrize(
    "bad",
    [
        *(
            request(host=each)
            for each in (b"", b"a@b.test", b"a.test/x", b"a b", b"a:x", b"a" * 300)
        ),
        *(request(each) for each in (b"*", b"http://b.test/", b".b.test/", b"@b.test/")),
        b"GET / HTTP/1.0\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
        b"SSH-2.0-client\r\n\r\n",
    ],
    ids=lambda each: repr(each[:40]),
)
def test_only_a_sane_host_and_path_are_redirected(bad):
    assert answer(bad).startswith(b"HTTP/1.1 400")


@pytest.fixture
async def port(tmp_path, monkeypatch):
    async def fail(*_):
        raise RuntimeError

    monkeypatch.setattr(protocol, "HEAD_TIMEOUT_S", 2)
    sock = socket.create_server(("127.0.0.1", 0))
    context = tls.issue_private(tmp_path, "a.test")[0]
    async with protocol.serving(open_to_pages(fail), [sock], context):
        yield sock.getsockname()[1]


async def test_a_plain_request_is_limited_in_size_and_time(port):
    async def reply_to(data):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(data)
        try:
            return (await asyncio.wait_for(reader.read(), 30))[:12]
        finally:
            writer.close()

    endless = b"GET /" + b"x" * 2 * MAX_HEAD_BYTES
    sent = [request(), endless, request()[:-1], b"", b"\x16"]
    replies = await asyncio.gather(*map(reply_to, sent))
    assert replies == [b"HTTP/1.1 307", b"HTTP/1.1 400", b"", b"", b""]


async def test_a_page_can_read_an_internal_error(port):
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    async with httpx.AsyncClient(verify=unverified, trust_env=False) as client:
        reply = await client.get(f"https://127.0.0.1:{port}/", headers={"Origin": "https://b.test"})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (500, "*")
