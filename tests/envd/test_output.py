import pytest
from hypothesis import given
from hypothesis import strategies as st

from envd import wire
from envd.errors import Refusal
from envd.output import KEPT_BYTES, MAX_LAG_BYTES, OutputLog

BLOCK = 64 * 1024


def nothing():
    pass


def read_all(log, listener):
    events = []
    while event := log.take(listener):
        events.append(event)
        log.acknowledge(event.end_offset)
    return events


def labelled(events):
    return [
        (event.stream, byte)
        for event in events
        if isinstance(event, wire.Output)
        for byte in event.data
    ]


writes = st.tuples(st.sampled_from(["stdout", "stderr"]), st.binary(min_size=1, max_size=8))


@given(st.lists(writes | st.sampled_from(["read", "reconnect"])))
def test_a_reader_that_comes_and_goes_gets_every_byte_once(steps):
    log, written, read = OutputLog(nothing), [], []
    listener = log.attach(nothing)
    for step in steps:
        if step == "read":
            read += read_all(log, listener)
        elif step == "reconnect":
            log.take(listener)  # Sent, but never acknowledged.
            log.detach(listener)
            listener = log.attach(nothing)
        else:
            log.append(*step)
            written += [(step[0], byte) for byte in step[1]]
    log.finish(3, None, False)
    read += read_all(log, listener)
    assert labelled(read) == written
    assert read[-1].code == 3 and log.exit_delivered


def test_with_no_listener_the_newest_output_is_kept():
    log = OutputLog(nothing)
    for number in range(100):
        assert log.has_room()
        log.append("stdout", bytes([number]) * BLOCK)
    kept = b"".join(event.data for event in read_all(log, log.attach(nothing)))
    assert KEPT_BYTES <= len(kept) <= KEPT_BYTES + BLOCK and kept[-1] == 99


def test_a_lone_slow_listener_holds_the_process_back():
    woken = []
    log = OutputLog(lambda: woken.append(True))
    listener = log.attach(nothing)
    while log.has_room():
        log.append("stdout", bytes(BLOCK))
    assert log.size == KEPT_BYTES
    log.acknowledge(log.take(listener).end_offset)
    assert log.has_room() and woken


def test_a_stalled_listener_is_dropped_and_holds_nobody_back():
    log = OutputLog(nothing)
    stalled, live = log.attach(nothing), log.attach(nothing)
    for _ in range(2 * MAX_LAG_BYTES // BLOCK):
        assert log.has_room() and log.size <= MAX_LAG_BYTES + BLOCK
        log.append("stdout", bytes(BLOCK))
        assert len(read_all(log, live)) == 1
    with pytest.raises(Refusal, match="fell more than"):
        log.take(stalled)
