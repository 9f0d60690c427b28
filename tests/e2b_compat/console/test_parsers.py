import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.console.access import COOKIE, cookie_token
from e2b_compat.console.listing import MAX_SEARCH_CHARS, Search
from e2b_compat.console.ports import parse_listeners
from e2b_compat.http.errors import ApiError

PLAIN = st.text(st.characters(exclude_characters='"=', exclude_categories=["Cs"]), min_size=1)
TOKENS = st.from_regex(r"[A-Za-z0-9_-]+", fullmatch=True)


@given(st.dictionaries(PLAIN, PLAIN, max_size=3), st.lists(PLAIN, max_size=3))
def test_a_search_keeps_what_is_quoted_together(metadata, words):
    terms = [
        f'{key}="{text}"' if key.isalnum() else f'"{key}={text}"' for key, text in metadata.items()
    ]
    text = "  ".join([*terms, *(f'"{each}"' for each in words)])
    assert Search.parse(text) == (metadata, [each.casefold() for each in words])


@given(st.text("ab=\"'\\# \t\0", max_size=12))
def test_any_search_is_understood_even_half_typed(text):
    metadata, words = Search.parse(text)
    assert all(words) and '"' not in "".join([*words, *metadata, *metadata.values()])


def test_an_overlong_search_is_refused():
    with pytest.raises(ApiError, match=str(MAX_SEARCH_CHARS)):
        Search.parse("a" * (MAX_SEARCH_CHARS + 1))


@given(st.lists(st.tuples(st.ip_addresses(), st.integers(0, 65535), st.booleans())), st.binary())
def test_listeners_are_read_from_the_kernels_table(sockets, noise):
    lines, expected = [b"  sl  local_address rem_address   st"], {}
    for number, (address, port, listens) in enumerate(sockets):
        words = [address.packed[i : i + 4][::-1].hex() for i in range(0, len(address.packed), 4)]
        state = "0A" if listens else "01"
        lines.append(f"{number:4}: {''.join(words)}:{port:04X} 0:0000 {state} 0".upper().encode())
        if listens:
            local = (getattr(address, "ipv4_mapped", None) or address).is_loopback
            expected[port] = expected.get(port, True) and local
    assert parse_listeners(b"\n".join([*lines, b"x" + noise.replace(b"\n", b"")])) == expected


def test_a_port_is_local_only_if_all_its_listeners_are():
    table = b" 0: 0100007F:1F40 0:0 0A \n 1: 00000000:1F40 0:0 0A \n 2: 0100007F:0050 0:0 0A \n"
    assert parse_listeners(table) == {8000: False, 80: True}


@given(
    st.text(st.characters(max_codepoint=255, exclude_characters=";"), min_size=1), TOKENS, TOKENS
)
def test_no_cookie_that_a_sibling_can_set_is_taken_for_the_consoles(prefix, theirs, ours):
    planted = f"{prefix}{COOKIE}={theirs}"
    assert cookie_token(f"a=b; {planted}") == ""
    assert cookie_token(f"{planted}; {COOKIE}={ours}; c=d") == ours
