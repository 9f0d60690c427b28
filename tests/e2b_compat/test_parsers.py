import asyncio
import contextlib
import gzip
from urllib.parse import quote, urlencode

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.control.listing import parse_metadata_filter
from e2b_compat.control.paging import decode_cursor, encode_cursor
from e2b_compat.envd_api.download import parse_range
from e2b_compat.envd_api.multipart import MultipartReader
from e2b_compat.envd_api.upload import gunzip
from e2b_compat.http.errors import ApiError
from engine import InvalidRequest, Reference, end_to_end
from tests.support.strategies import split


async def arriving(pieces):
    for piece in pieces:
        yield piece


def read_multipart(content_type, pieces):
    async def read():
        reader, found = MultipartReader(content_type, arriving(pieces)), []
        while part := await reader.next_part():
            found.append((part.filename, b"".join([data async for data in reader.content()])))
        return found

    return asyncio.run(read())


def inflate(pieces):
    async def read():
        return [data async for data in gunzip(arriving(pieces))]

    return asyncio.run(read())


names = st.text(
    st.characters(codec="utf-8", min_codepoint=32, exclude_characters="%")
    | st.sampled_from('/\\";= '),
    min_size=1,
)
contents = st.lists(st.binary() | st.sampled_from([b"\r\n", b"\r\n--", b"\r\n--edg"])).map(b"".join)
MULTIPART = "multipart/form-data; boundary=edge"


def form(files):
    parts = [("file", each) for each in files]
    return httpx.Request(
        "POST", "http://localhost", files=parts, headers={"content-type": MULTIPART}
    ).read()


@given(st.lists(st.tuples(names, contents), min_size=1, max_size=4), st.data())
def test_multipart_keeps_whole_names_and_content_however_it_is_split(files, data):
    assert read_multipart(MULTIPART, data.draw(split(form(files)))) == files


@given(contents, st.data())
def test_a_cut_multipart_body_is_an_error(content, data):
    body = form([("name", content)])
    with pytest.raises(ApiError):
        read_multipart(
            MULTIPART, data.draw(split(body[: data.draw(st.integers(0, len(body) - 5))]))
        )


@given(st.binary().map(b"--edge\r\n".__add__) | st.binary(min_size=1))
def test_multipart_garbage_is_the_clients_error(garbage):
    with pytest.raises(ApiError):
        read_multipart(MULTIPART, [garbage])


@given(
    st.lists(
        st.binary() | st.sampled_from([bytes(2**18), bytes(2**19 + 1)]), min_size=1, max_size=3
    ),
    st.data(),
)
def test_gzip_members_inflate_in_bounded_pieces(members, data):
    pieces = inflate(data.draw(split(b"".join(map(gzip.compress, members)))))
    assert b"".join(pieces) == b"".join(members)
    assert all(len(piece) <= 2**18 for piece in pieces)


@given(st.binary(), st.integers(1, 18))
def test_cut_gzip_is_an_error(content, missing):
    with pytest.raises(ApiError):
        inflate([gzip.compress(content)[:-missing]])


@given(st.integers(0, 20), st.integers(0, 30), st.integers(0, 30))
def test_ranges_select_what_slices_do(size, first, last):
    content = list(range(size))
    assert list(parse_range(f"bytes={first}-").within(size)) == content[first:]
    assert list(parse_range(f"bytes=-{last}").within(size)) == content[max(0, size - last) :]
    span = parse_range(f"bytes={first}-{last}")
    assert span is None if last < first else list(span.within(size)) == content[first : last + 1]


@given(st.dictionaries(st.text(min_size=1), st.text()))
def test_the_metadata_filter_undoes_the_sdks_encoding(metadata):
    sent = urlencode({quote(key): quote(value) for key, value in metadata.items()})
    assert parse_metadata_filter(sent) == metadata


@given(st.floats(0, 2**33), st.text())
def test_cursors_round_trip(moment, name):
    assert decode_cursor(encode_cursor((moment, name))) == (moment, name)


@given(st.text() | st.text("ab/:.-_=&%0"))
def test_any_text_is_parsed_or_refused(text):
    assert parse_range(text) is None
    for parse in (decode_cursor, parse_metadata_filter):
        with contextlib.suppress(ApiError):
            parse(text)
    with contextlib.suppress(InvalidRequest):
        owner, name, tag = Reference.parse(text)
        assert (f"{owner}/" if owner else "") + name + (f":{tag}" if tag else "") == text.lower()


def test_the_connection_header_cannot_remove_a_messages_framing():
    headers = [
        (b"connection", b"Content-Length, X-Hop"),
        (b"content-length", b"3"),
        (b"x-hop", b"1"),
    ]
    assert end_to_end(headers) == [(b"content-length", b"3")]
