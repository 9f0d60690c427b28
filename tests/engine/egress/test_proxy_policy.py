"""The proxies' settings, and what the policy lets a proxy be asked for."""

import urllib.parse

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config import EgressConfig
from engine.egress import site
from engine.egress.messages import Site
from engine.egress.policy import EVERYTHING, Mode, Policy
from engine.egress.upstream import STAND_IN, Upstream, make_upstream_proxy
from engine.egress.validation import make_egress, make_egress_proxy
from engine.egress.vault import Vault
from engine.errors import InvalidRequest

PUBLIC, OTHER = "93.184.1.10", "93.184.2.10"
NEARLY_VALID = st.text("htps:/@.*%[]0159aF- \n\udc80", max_size=20) | st.text(max_size=20)


def policy(*exceptions, resolves=False, host=Site(), **network):  # noqa: B008
    proxy = make_upstream_proxy("http://proxy.test:3128", exceptions, resolves=resolves)
    return Policy(make_egress(**network), msgspec.structs.replace(host, proxy=proxy))


@pytest.mark.parametrize(
    ("url", "meant"),
    [
        ("http://Proxy.test", ("proxy.test", 80, False, b"")),
        ("HTTPS://proxy/", ("proxy", 443, True, b"")),
        ("http://u@10.0.0.1:3128", ("10.0.0.1", 3128, False, b"u:")),
        ("http://CORP%5Cu:p@s:s/#%ff@proxy:1\n", ("proxy", 1, False, b"CORP\\u:p@s:s/#\xff")),
    ],
)
def test_a_url_is_read(url, meant):
    proxy = make_upstream_proxy(url)
    assert (proxy.host, proxy.port, proxy.tls, proxy.credentials) == meant


@given(st.binary(min_size=1), st.binary(), st.integers(1, 65535))
def test_any_credentials_can_be_given_and_none_is_shown(user, password, port):
    quoted = ":".join(urllib.parse.quote(each, safe="") for each in (user, password + b"canary"))
    proxy = make_upstream_proxy(f"http://{quoted}@a.test:{port}")
    assert (proxy.credentials, proxy.port) == (user + b":" + password + b"canary", port)
    assert "canary" not in repr(Site(proxy=proxy))


@given(st.sampled_from(["", "http://", "http://u:canary@"]), NEARLY_VALID)
def test_any_url_is_read_or_refused_without_being_quoted(start, rest):
    try:
        proxy = make_upstream_proxy(start + rest)
    except InvalidRequest as error:
        assert "canary" not in str(error)
    else:
        assert 0 < proxy.port < 65536 and proxy.host.isascii() and not set(proxy.host) & set(" @:/")


@given(NEARLY_VALID)
def test_any_exception_is_refused_or_usable_and_only_a_star_covers_everything(entry):
    try:
        proxy = make_upstream_proxy("http://proxy", [entry])
    except InvalidRequest:
        return
    assert Upstream(proxy, Site()).skips_name("z.zz", 443) == (entry == "*")


@pytest.mark.parametrize(
    ("entry", "direct"),
    [
        ("A.test.", {"a.test", "b.a.test"}),
        (".a.test", {"b.a.test"}),
        ("*.a.test", {"b.a.test"}),
        ("a.test:443", {"a.test", "b.a.test"}),
        ("a.test:80", set()),
        (PUBLIC, {PUBLIC}),
        ("93.184.1.7/24:443", {PUBLIC}),
        ("::1", set()),
        ("[::1]:443", set()),
        ("*", {"a.test", "b.a.test", "ba.test", PUBLIC, OTHER}),
    ],
)
def test_exceptions_mean_what_they_do_in_no_proxy(entry, direct):
    upstream = policy(entry).upstream
    names = {each for each in ("a.test", "b.a.test", "ba.test") if upstream.skips_name(each, 443)}
    assert names | {each for each in (PUBLIC, OTHER) if upstream.skips_address(each, 443)} == direct


def test_udp_and_pings_reach_only_what_is_dialled_directly():
    opened = Site(exceptions=[("10.0.0.0/8", None)])
    judge = policy(PUBLIC, resolves=True, host=opened).judge_datagram
    reasons = [judge(each, 0).reason for each in (PUBLIC, "10.0.0.1", OTHER, STAND_IN, "127.0.0.1")]
    assert reasons == [*["open_default"] * 2, *["proxy_only"] * 2, "private_address"]
    assert judge(OTHER, 123).mode is judge(STAND_IN, 123).mode is Mode.DENY


@pytest.mark.parametrize(
    ("network", "passed"),
    [
        ({}, True),
        ({"deny": ["10.0.0.0/8", "169.254.169.254", "fc00::/7"]}, True),
        ({"deny": [OTHER]}, False),
        ({"deny": ["10.0.0.0/7"]}, False),
        ({"deny": [EVERYTHING], "allow": [PUBLIC]}, False),
        ({"deny": [EVERYTHING], "allow": [PUBLIC, "b.test"]}, False),
        ({"allow_internet": False, "allow": [EVERYTHING]}, False),
        ({"deny": [EVERYTHING], "allow": ["a.test"]}, True),
        ({"deny": [EVERYTHING], "allow": ["*"]}, True),
    ],
)
def test_a_name_is_passed_only_if_the_policy_allows_it_at_any_address(network, passed):
    rules = policy(resolves=True, **network)
    assert rules.passes_name("a.test", 443) == rules.stands_in("a.test") == passed
    assert rules.judge(PUBLIC, 443, "a.test").resolve == passed
    assert (rules.judge(STAND_IN, 443, "a.test").mode is not Mode.DENY) == passed
    assert rules.judge(STAND_IN, 22, None).reason == "name_needed"
    assert not policy(**network).passes_name("a.test", 443)


@pytest.mark.parametrize(
    "name",
    ["localhost", "a.localhost", "wiki", "metadata.google.internal", "me.test", "proxy.test"],
)
def test_a_name_of_the_proxys_own_neighbourhood_is_never_passed(name):
    rules = policy(resolves=True, host=Site(hosts_file_names=["me.test"]))
    assert not rules.passes_name(name, 80) and rules.judge(STAND_IN, 80, name).mode is Mode.DENY


def test_a_name_is_awaited_only_where_it_can_change_the_way():
    assert not policy(OTHER).name_matters(PUBLIC, 443)
    assert policy("a.test").name_matters(PUBLIC, 443)
    assert not policy(PUBLIC, resolves=True).name_matters(PUBLIC, 443)
    assert not policy(resolves=True).name_matters(PUBLIC, 22)


def test_neither_an_exception_nor_a_mirror_opens_the_proxys_port(monkeypatch):
    monkeypatch.setattr(site, "_host_addresses", lambda: ["127.0.0.0/8", "10.0.0.2/32"])
    proxy = make_upstream_proxy("http://localhost:80")
    config = EgressConfig(exceptions=((EVERYTHING, None),), proxy=proxy)
    surveyed = site.survey(config, {"mirror.test": ["10.0.0.2"]}, (), ["127.0.0.1"])
    rules = Policy(make_egress(), surveyed)
    for address in ("127.0.0.1", "127.0.0.2", "10.0.0.2"):
        assert rules.judge(address, 80, "mirror.test").reason == "private_address"
        assert rules.vet(address, 80, "mirror.test").reason == "private_address"
        assert rules.judge(address, 443, None).reason == "open_default"


def test_a_sealed_password_opens_only_for_its_owner_and_address():
    vault = Vault(None, bytes(32), None, None)
    egress = make_egress(proxy=make_egress_proxy("a.test:1080", "u", "canary-é"))
    stored = vault.sealed("a", egress)
    assert b"canary" not in msgspec.msgpack.encode(stored) and "canary" not in repr(egress)
    assert vault.unsealed("a", stored) == vault.unsealed("a", vault.sealed("a", stored)) == egress
    moved = msgspec.structs.replace(stored.proxy, host="b.test")
    cut = msgspec.structs.replace(stored.proxy, sealed_password=b"x")
    for owner, proxy in (("b", stored.proxy), ("a", moved), ("a", cut)):
        with pytest.raises(InvalidRequest, match="cannot be decrypted"):
            vault.sealed(owner, make_egress(proxy=proxy))
