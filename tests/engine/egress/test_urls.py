from urllib.parse import urlsplit

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.egress.urls import Url, parse_url
from engine.errors import InvalidRequest

PIECES = [
    "http://",
    "HTTPS://",
    "a.test",
    "B",
    ".",
    "1.2.3.4",
    ":",
    "80",
    "/",
    "?",
    "#",
    "@",
    "\\",
    "%0a",
    " ",
    "\n",
    "é",
]


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("https://Hooks.Test.", Url(True, "hooks.test", 443, "/")),
        ("http://1.2.3.4:81?a=b#c", Url(False, "1.2.3.4", 81, "/?a=b")),
    ],
)
def test_a_url_is_brought_into_one_form(text, parsed):
    assert parse_url(text) == parsed


@pytest.mark.parametrize(
    "text",
    [
        *(
            "ftp://a.test",
            "a.test",
            "http://",
            "http://u:p@a.test",
            "http://a.test:0",
            "http://[::1]/",
        ),
        *("http://2130706433", "http://0x7f.1", "http://127.1", "http://a.test/\r\nX: y"),
        "http://a.test/" + "x" * 2048,
    ],
)
def test_a_doubtful_url_is_refused(text):
    with pytest.raises(InvalidRequest, match="the URL must be"):
        parse_url(text)


@given(
    st.sampled_from(PIECES[:2]),
    st.sampled_from(PIECES[2:6]),
    st.lists(st.sampled_from(PIECES), max_size=5),
)
def test_what_is_accepted_means_the_same_to_another_parser_and_can_be_sent(scheme, host, rest):
    text = scheme + host + "".join(rest)
    try:
        url = parse_url(text)
    except InvalidRequest:
        return
    theirs = urlsplit(text)
    assert (url.host, url.port) == (
        theirs.hostname.removesuffix("."),
        theirs.port or (443 if url.tls else 80),
    )
    h11.Request(method="POST", target=url.target, headers=[("host", url.authority)])
