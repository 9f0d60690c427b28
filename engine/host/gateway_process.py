"""Starts and stops the egress gateway's process."""

import os
import socket
import subprocess
import threading

from engine.host.cgroups import Cgroup
from engine.host.confinement import start_python

_CPUS, _MEMORY_MIB = 2, 2048


class GatewayProcess:
    def __init__(self, name: str, uid: int) -> None:
        self._uid, self._cgroup = uid, Cgroup.root().child(f"{name}-gateway")
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def start(self) -> tuple[socket.socket, socket.socket]:
        """Start the gateway, and return its channels for messages and for descriptors.

        The gateway exits when they close. This call blocks.
        """
        control, their_control = socket.socketpair()
        descriptors, their_descriptors = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptors.setblocking(False)
        with self._lock, their_control, their_descriptors:
            self._cgroup.create(_CPUS, _MEMORY_MIB)
            trust = {key: text for key, text in os.environ.items() if key.startswith("SSL_CERT_")}
            self._child = start_python(
                "engine.egress.gateway.main", self._uid, [their_control, their_descriptors], trust
            )
            self._cgroup.add(self._child.pid)
        return control, descriptors

    def stop(self) -> None:
        """Kill the gateway, if it runs. This call blocks."""
        with self._lock:
            self._cgroup.destroy()
            if self._child:
                self._child.kill()
                self._child.wait()
            self._child = None
