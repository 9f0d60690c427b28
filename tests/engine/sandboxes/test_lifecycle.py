"""The table of states by itself. `tests/e2e/test_lifecycle_model.py` walks it with real VMs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.records import State
from engine.sandboxes.lifecycle import TRANSITIONS, Change, Phase, allows, require_step


def test_the_table_has_every_stored_state_and_uses_every_change():
    assert set(TRANSITIONS) == set(Phase) == {Phase.NEW, Phase.ENDED, *map(Phase, State)}
    assert {change for row in TRANSITIONS.values() for change in row} == set(Change)


@given(st.lists(st.sampled_from(Change)))
def test_after_any_history_a_sandbox_can_run_or_end_unless_it_has_ended(changes):
    phase, ended = TRANSITIONS[Phase.NEW][Change.START], False
    for change in changes:
        if allows(phase, change):
            require_step(phase, phase := TRANSITIONS[phase][change])
            ended = ended or change is Change.END
        assert (phase is Phase.ENDED) == ended and phase is not Phase.NEW
        ways_on = [TRANSITIONS[phase].get(each) for each in (Change.CONNECT, Change.END)]
        assert ways_on == ([None, None] if ended else [Phase.RUNNING, Phase.ENDED])


@pytest.mark.parametrize(
    ("old", "new"),
    [(Phase.ENDED, Phase.RUNNING), (Phase.NEW, Phase.PAUSED), (Phase.PAUSED, Phase.SUSPENDED)],
)
def test_a_step_that_the_table_lacks_is_a_bug(old, new):
    with pytest.raises(RuntimeError, match=f"from {old} to {new}"):
        require_step(old, new)
