"""A secret that only one run of a sandbox has, in a file and in the memory of a process."""

import secrets

from tests.support.cluster_base import SLOW


class Mark:
    def __init__(self, sandbox):
        self.put(sandbox)

    def put(self, sandbox):
        self.text = secrets.token_hex(8)
        sandbox.files.write("mark", self.text, **SLOW)
        holder = sandbox.commands.run(
            "exec sleep infinity", background=True, envs={"MARK": self.text}, timeout=0, **SLOW
        )
        self.pid = holder.pid
        holder.disconnect()

    def check(self, sandbox):
        found = sandbox.commands.run(f"cat mark /proc/{self.pid}/environ", **SLOW).stdout
        assert found.startswith(self.text) and f"MARK={self.text}\0" in found

    def check_and_renew(self, sandbox):
        self.check(sandbox)
        self.put(sandbox)
