"""Netlink requests for links, addresses, routes and nftables, encoded and decoded by pyroute2.

They travel over a plain socket. Each of pyroute2's own sockets runs an event loop, which costs
about a millisecond, and fails under uvloop and in a thread whose loop is running.

Import this module where it is used. Loading pyroute2 takes 150 ms and 9 MiB, and only the root
process needs it.
"""

import errno
import functools
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from pyroute2.netlink import (
    NETLINK_NETFILTER,
    NETLINK_ROUTE,
    NLM_F_ACK,
    NLM_F_APPEND,
    NLM_F_CREATE,
    NLM_F_DUMP,
    NLM_F_MULTI,
    NLM_F_REQUEST,
    NLMSG_DONE,
    nlmsg,
    rtnl,
)
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.marshal import Marshal
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_NFTABLES, nfgen_msg
from pyroute2.netlink.nfnetlink import nftsocket as nft
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

_LOOPBACK_INDEX, _LOCAL_TABLE = 1, 255
_BATCH_BEGIN, _BATCH_END = 16, 17
_NFTABLES = NFNL_SUBSYS_NFTABLES << 8


class _Rule(nfgen_msg):  # type: ignore[misc]
    """A rule whose expressions stay bytes, since pyroute2 cannot encode those that it decodes."""

    prefix = "NFTA_RULE_"
    nla_map = (
        (1, "NFTA_RULE_TABLE", "asciiz"),
        (2, "NFTA_RULE_CHAIN", "asciiz"),
        (4, "NFTA_RULE_EXPRESSIONS", "cdata"),
    )


# Each kind of object: its class, the requests that list and make it, and the attributes that
# define it. Handles and counts are left out.
_RULESET = (
    (nft.nft_table_msg, nft.NFT_MSG_GETTABLE, nft.NFT_MSG_NEWTABLE, "name flags"),
    (nft.nft_chain_msg, nft.NFT_MSG_GETCHAIN, nft.NFT_MSG_NEWCHAIN, "table name hook policy type"),
    (_Rule, nft.NFT_MSG_GETRULE, nft.NFT_MSG_NEWRULE, "table chain expressions"),
)
_PARSER = Marshal()
_PARSER.msg_map = {_NFTABLES | making: kind for kind, _, making, _ in _RULESET}
_PARSER.msg_map[_NFTABLES | nft.NFT_MSG_NEWGEN] = nft.nft_gen_msg


def configure_loopback(address: str) -> None:
    """Bring loopback up in this thread's namespace, and give it `address` as well."""
    _apply(
        NETLINK_ROUTE,
        _encode_changes([_link_up(_LOOPBACK_INDEX), _address(_LOOPBACK_INDEX, address, 32)]),
    )


def configure_tap(index: int, host: str, host_mac: str, guest: str, guest_mac: str) -> None:
    """Bring a tap up with the guest as its neighbour, and make every other address local."""
    _apply(NETLINK_ROUTE, _tap_requests(index, host, host_mac, guest, guest_mac))


def ruleset_generation() -> int:
    """Return the number that the kernel raises with each change to this thread's rules."""
    request = _encode(_message(nfgen_msg, _NFTABLES | nft.NFT_MSG_GETGEN))
    (reply,) = _exchange(NETLINK_NETFILTER, request)
    return int(reply.get_attr("NFTA_GEN_ID"))


def dump_ruleset() -> list[bytes]:
    """Return the requests that make this thread's tables, chains and rules again."""
    changes = []
    for kind, listing, making, names in _RULESET:
        defining = {kind.name2nla(name) for name in names.split()}
        request = _encode(_message(nfgen_msg, _NFTABLES | listing), NLM_F_DUMP)
        for found in _exchange(NETLINK_NETFILTER, request):
            change = _message(kind, _NFTABLES | making, nfgen_family=found["nfgen_family"])
            change["attrs"] = [(each[0], each[1]) for each in found["attrs"] if each[0] in defining]
            changes.append(change)
    return _encode_changes(changes, NLM_F_APPEND)


def commit_ruleset(requests: Sequence[bytes]) -> None:
    """Apply what `dump_ruleset` returned to this thread's namespace, as one transaction."""
    _apply(NETLINK_NETFILTER, [_batch_mark(_BATCH_BEGIN), *requests, _batch_mark(_BATCH_END)])


@functools.cache  # Encoding them again would add about 1 ms to each create.
def _tap_requests(index: int, host: str, host_mac: str, guest: str, guest_mac: str) -> list[bytes]:
    network = ipaddress.ip_network((host, 30), strict=False)
    neighbour = _message(
        ndmsg,
        rtnl.RTM_NEWNEIGH,
        family=socket.AF_INET,
        ifindex=index,
        state=NUD_PERMANENT,
        attrs=[("NDA_DST", guest), ("NDA_LLADDR", guest_mac)],
    )
    return _encode_changes(
        [
            _link_up(index, ("IFLA_ADDRESS", host_mac)),
            _address(
                index, host, network.prefixlen, ("IFA_BROADCAST", str(network.broadcast_address))
            ),
            neighbour,
            # The narrower route keeps the guest's address its own.
            _route(index, guest, 32, "unicast", "link"),
            _route(index, "0.0.0.0", 0, "local", "host"),
        ]
    )


@functools.cache
def _batch_mark(kind: int) -> bytes:
    return _encode(_message(nfgen_msg, kind, res_id=NFNL_SUBSYS_NFTABLES))


def _link_up(index: int, *attrs: tuple[str, str]) -> nlmsg:
    # With no mask of changes, every other flag is cleared, including multicast.
    return _message(ifinfmsg, rtnl.RTM_SETLINK, index=index, flags=IFF_UP, attrs=list(attrs))


def _address(index: int, address: str, bits: int, *attrs: tuple[str, str]) -> nlmsg:
    return _message(
        ifaddrmsg,
        rtnl.RTM_NEWADDR,
        family=socket.AF_INET,
        index=index,
        prefixlen=bits,
        attrs=[("IFA_LOCAL", address), *attrs],
    )


def _route(index: int, address: str, bits: int, kind: str, scope: str) -> nlmsg:
    return _message(
        rtmsg,
        rtnl.RTM_NEWROUTE,
        family=socket.AF_INET,
        dst_len=bits,
        table=_LOCAL_TABLE,
        proto=rtnl.rt_proto["boot"],
        scope=rtnl.rt_scope[scope],
        type=rtnl.rt_type[kind],
        attrs=[("RTA_DST", address), ("RTA_OIF", index)],
    )


def _message(message_class: type[nlmsg], kind: int, **fields: Any) -> nlmsg:
    message = message_class()
    message.update(fields)
    message["header"]["type"] = kind
    return message


def _encode(message: nlmsg, flags: int = 0) -> bytes:
    message["header"]["flags"] = NLM_F_REQUEST | flags
    message.encode()
    return bytes(message.data)


def _encode_changes(changes: Sequence[nlmsg], flags: int = 0) -> list[bytes]:
    # Errors are always reported, and in order, so one acknowledgement speaks for all.
    return [
        _encode(change, flags | NLM_F_CREATE | (NLM_F_ACK if change is changes[-1] else 0))
        for change in changes
    ]


def _apply(protocol: int, requests: Sequence[bytes]) -> None:
    list(_exchange(protocol, b"".join(requests)))


def _exchange(protocol: int, request: bytes) -> Iterator[nlmsg]:
    """Send `request` in this thread's namespace and yield the answer. A refusal is an OSError."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as sock:
        sock.settimeout(10)
        sock.send(request)
        while True:
            for reply in _PARSER.parse(sock.recv(65536)):
                header = reply["header"]
                if error := header["error"]:
                    code = error.code if isinstance(error, NetlinkError) else errno.EBADMSG
                    raise OSError(code, os.strerror(code)) from error
                if header["type"] == NLMSG_DONE:
                    return
                yield reply
                if not header["flags"] & NLM_F_MULTI:
                    return
