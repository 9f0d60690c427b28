"""The red team's ways for root in a guest to use the network, and its attempts as tests."""

from e2b_compat.redteam import trial
from e2b_compat.redteam.attempts import ATTEMPTS
from e2b_compat.redteam.guests import CANARY, curl, guest, injecting, only, root, send
from e2b_compat.redteam.payloads import get
from e2b_compat.settings import flag

__all__ = ["CANARY", "curl", "get", "guest", "injecting", "only", "root", "send"]
ON_EVERY_VMM = ["forged_dns", "shared_address", "host_switch", "secret_to_wrong_peer"]
ON_EVERY_VMM += ["http2_authority", "datagrams_under_names"]


class Target:
    """A test's server, as the red team's attempts want it."""

    def __init__(self, server):
        self._server, self.flags = server, []
        self.data, self.log, self.gateway_pid = server.data, server.log, server.gateway_pid

    def run_with(self, changes):
        flags = [
            f"{flag(name)}={','.join(value) if isinstance(value, list) else value}"
            for name, value in changes.items()
        ]
        if flags != self.flags:
            self.flags = flags
            self.restart()

    def restart(self):
        self._server.restart(*self.flags)


def assert_holds(name, server, internet):
    target = Target(server)
    outcome = trial.run(ATTEMPTS[name], target, internet)
    if target.flags:
        server.clear()
        server.stop()
    assert outcome.held and outcome.control_passed, "\n".join(outcome.problems)
