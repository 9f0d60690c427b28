"""The headers that pass between a front and a node. No client or guest can set one."""

PREFIX = b"x-e2b-compat-"
TARGET = PREFIX + b"target"  # The port and the sandbox, as the front has read them.
MISDIRECTED = PREFIX + b"misdirected"  # With status 421: the node has not touched the body.
GAP = PREFIX + b"gap"  # The request met something that the server lacks.
