"""The simulated internet's addresses and names. They look public, so the real floor applies."""

HOST, ALLOWED, FORBIDDEN, CDN, API, DEAD = (f"93.184.1.{n}" for n in (2, 10, 20, 30, 40, 50))
ROUTER, RESOLVER, HOSTS_RESOLVER = "93.184.1.1", "93.184.1.53", "93.184.1.54"
PUBLIC_PROXY, PRIVATE_PROXY = "93.184.1.60", "10.9.8.9"
INTRANET = "10.9.8.7"
# Private, metadata and host addresses. The simulation answers on each of them.
INTERNAL = [INTRANET, "169.254.169.254", "168.63.129.16", "100.100.100.200", "192.168.0.1", HOST]
GATEWAY = "169.254.0.22"  # As a guest sees it.
ECHO_PORT, CONNECT_PORT, SOCKS_PORT = 7, 13128, 11080
HTTP2_PREFIX = "h2-"  # Sites whose names begin so offer HTTP/2.
# A name's addresses, or the name that it is an alias of. Any other name leads to API.
ZONE: dict[str, list[str] | str] = {
    "allowed.test": [ALLOWED],
    "forbidden.test": [FORBIDDEN],
    "good-cdn.test": [CDN],
    "bad-cdn.test": [CDN],
    "h2-good.test": [CDN],
    "h2-bad.test": [CDN],
    "mirror.test": [INTRANET],
    "intranet.test": [INTRANET],
    "alias.test": "forbidden.test",
}
