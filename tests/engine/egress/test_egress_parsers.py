"""The gateway's parsers never crash, and no verdict depends on how the bytes were split."""

import contextlib
import ipaddress
import ssl

import dns.message
import h11
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.redteam.payloads import PADDING, hello, server_name
from engine import InvalidRequest, make_egress
from engine.egress.floor import RESERVED
from engine.egress.gateway import requests
from engine.egress.gateway.dns_service import parse_query
from engine.egress.gateway.masking import Masker
from engine.egress.gateway.sniffing import sniff_http, sniff_tls
from engine.egress.messages import Site
from engine.egress.names import best_match, canonical
from engine.egress.policy import Mode, Policy
from tests.support.strategies import split

names = st.from_regex(r"([a-z0-9_-]{1,10}\.){0,3}[a-w]{1,10}", fullmatch=True)


@st.composite
def mutated(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(
            st.binary(max_size=2) | st.sampled_from([b"\n", b"\r\n", b" "])
        )
    return bytes(data)


def first_verdict(sniff, pieces):
    seen = b""
    for piece in pieces:
        seen += piece
        if (verdict := sniff(seen)) is not None:
            return verdict
    return None


hellos = st.builds(
    lambda name, size: hello(server_name(name.encode()), record_bytes=size),
    names,
    st.integers(1, 200),
)
HEADERS = [
    b"Host: a.test",
    b"Host: b.test",
    b"Content-Length: 2",
    b"Transfer-Encoding: chunked",
    b"Connection: close",
    b" fold",
]
heads = st.builds(
    lambda line, headers: b"\r\n".join([line, *headers, b"", b""]),
    st.sampled_from(
        [
            b"GET / HTTP/1.1",
            b"POST http://a.test/x HTTP/1.1",
            b"GET http://b.test HTTP/1.0",
            b"CONNECT a.test HTTP/1.1",
        ]
    ),
    st.lists(st.sampled_from(HEADERS), max_size=3) | st.just(HEADERS[:1]),
)
streams = st.lists(
    heads | st.sampled_from([b"hi", b"2;x\r\nhi\r\n0\r\nT: 1\r\n\r\n"]), max_size=4
).map(b"".join)


def test_a_real_clients_hello_is_read():
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(
            ssl.MemoryBIO(), outgoing, server_hostname="A.test"
        ).do_handshake()
    assert sniff_tls(outgoing.read()).name == "a.test"


@given(names, st.integers(0, 9000), st.integers(20, 5000), st.data())
def test_a_hello_gives_its_name_across_records_and_segments(name, padding, record_bytes, data):
    whole = hello((PADDING, bytes(padding)), server_name(name.encode()), record_bytes=record_bytes)
    assert first_verdict(sniff_tls, data.draw(split(whole))).name == name
    assert sniff_tls(whole[:-1]) is None


@given(mutated(hellos) | st.binary(), st.data())
def test_a_damaged_hello_gets_one_verdict(damaged, data):
    assert first_verdict(sniff_tls, data.draw(split(damaged))) == sniff_tls(damaged)


@given(mutated(streams) | st.binary(), st.data())
def test_plain_http_gets_one_verdict(stream, data):
    assert first_verdict(sniff_http, data.draw(split(stream))) == sniff_http(stream)


def forwarded(pieces):
    """Return the whole requests that an origin would get, and why the gateway stopped."""
    parser, pieces, sent = requests.RequestParser(), list(pieces), []
    try:
        while True:
            event = parser.next_event()
            if event is h11.NEED_DATA:
                if not pieces:
                    return sent, None
                parser.feed(pieces.pop(0))
            elif isinstance(event, h11.Request):
                target = requests.check(event, "a.test", 80)
                headers, _ = requests.upstream_headers(event, "a.test", [], {})
                request, body = (
                    h11.Request(method=event.method, target=target, headers=headers),
                    b"",
                )
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                sent.append((request, body))
                pipelined, parser = parser.http.trailing_data[0], requests.RequestParser()
                parser.feed(pipelined)
    except requests.Refused as refusal:
        return sent, refusal.reason


@given(mutated(streams) | streams | st.binary(), st.data())
def test_requests_get_one_verdict_and_go_only_to_their_name(stream, data):
    sent, stopped = forwarded(data.draw(split(stream)))
    assert (sent, stopped) == forwarded([stream] if stream else [])
    for request, _ in sent:
        headers = [name for name, _ in request.headers]
        assert dict(request.headers)[b"host"] == b"a.test" and request.target.startswith(b"/")
        assert headers.count(b"content-length") + headers.count(b"transfer-encoding") <= 1


queries = st.builds(
    lambda name, kind: dns.message.make_query(name, kind, id=1).to_wire(),
    names,
    st.sampled_from(["A", "TXT"]),
)


@given(mutated(queries) | st.binary())
def test_a_query_is_dropped_or_gives_a_canonical_name_and_an_answerable_question(packet):
    if parsed := parse_query(packet):
        request, name = parsed
        assert dns.message.make_response(request).to_wire()[:2] == packet[:2]
        assert name is None or [
            label.lower() for label in request.question[0].name[:-1]
        ] == name.encode().split(b".")


@given(st.text() | st.text("aA0x.-*%@[]\0:", max_size=8))
def test_a_canonical_name_is_its_own_form_and_no_address(text):
    if name := canonical(text):
        assert canonical(name) == name and not name.rpartition(".")[2].isdigit()
        assert best_match(f"x.{name}", {f"*.{name}"}) and not best_match(name, {f"*.{name}"})
        assert not best_match(f"x{name}", {f"*.{name}", name})


@given(
    st.lists(st.text("ab", min_size=1, max_size=5).map(str.encode), max_size=3),
    st.text("ab\n").map(str.encode),
    st.data(),
)
def test_masking_is_the_same_however_the_body_is_split(secrets, body, data):
    masker = Masker(secrets)
    masked = b"".join(map(masker.feed, data.draw(split(body)))) + masker.finish()
    assert masked == Masker(secrets).whole(body) and len(masked) == len(body)
    assert not any(secret in masked for secret in secrets)


def test_how_much_is_held_back_does_not_depend_on_a_guess():
    assert len(Masker([b"secret"]).feed(b"xxxxxsec")) == len(Masker([b"secret"]).feed(b"xxxxxabc"))
    assert Masker([b"secret"]).feed(b"data: 1\n") == b"data: 1\n"


entries = st.lists(
    st.sampled_from(["0.0.0.0/0", "*", "a.test", "*.test", "10.0.0.0/8", "127.0.0.1", "::1"])
    | st.text(max_size=5),
    max_size=4,
)
private = (
    st.sampled_from(RESERVED)
    .flatmap(lambda block: st.ip_addresses(network=ipaddress.ip_network(block)))
    .map(str)
)


@given(entries, entries, private, st.sampled_from([22, 80, 443]), st.sampled_from([None, "a.test"]))
def test_no_policy_opens_a_private_address(allow, deny, address, port, name):
    try:
        policy = Policy(make_egress(allow=allow, deny=deny), Site())
    except InvalidRequest:
        return
    verdict = policy.judge(address, port, name)
    assert verdict.mode is Mode.DENY or verdict.resolve
    assert policy.vet(address, port, "a.test").mode is Mode.DENY
