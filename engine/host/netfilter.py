"""Reads and copies nftables rules over netlink, where starting `nft` would be too slow."""


def generation() -> bytes:
    """Return a value that changes whenever any rule of this thread's namespace does."""
    from engine.host import netlink

    return netlink.ruleset_generation().to_bytes(4)


def record() -> list[bytes]:
    """Return the messages that make this thread's rules again. The rules must not use sets."""
    from engine.host import netlink

    return netlink.dump_ruleset()


def replay(messages: list[bytes]) -> None:
    """Apply recorded messages to this thread's namespace. Either all take effect or none does."""
    from engine.host import netlink

    netlink.commit_ruleset(messages)
