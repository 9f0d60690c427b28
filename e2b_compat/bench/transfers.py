"""Benchmarks of bulk transfers to and from a guest."""

import time

import engine
from e2b_compat.bench.origin import ADDRESS, BLOCK, MIB, NAME
from e2b_compat.bench.rig import PATIENCE_S, Rig, Timings, timed

ROUNDS, SHORT_ROUNDS, LONG_ROUNDS = 21, 41, 3
_PATH, _PORT = "/home/user/bulk", 9000
_SOCAT = "socat -u -b 262144"
_LISTEN = f"TCP-LISTEN:{_PORT},reuseaddr"
_FILL = f"head -c {MIB}M /dev/zero > {_PATH}; sync; cat {_PATH} > /dev/null"
_CLEAR = f"rm -f {_PATH}; sync"


def upload(rig: Rig) -> Timings:
    def raw(vm: engine.BareVm) -> None:
        with vm.connect(_PORT) as sock:
            sock.sendall(data)
            sock.shutdown(1)
            sock.recv(1)  # The guest closes once all is written.

    rig.serve(pool_size=0)
    timings, data = Timings([], []), BLOCK * MIB
    with rig.create() as sandbox, rig.bare_vm() as vm:
        for _ in range(ROUNDS):
            timings.measured.append(
                timed(lambda: sandbox.files.write(_PATH, data, request_timeout=PATIENCE_S))
            )
            sandbox.commands.run(_CLEAR, timeout=0)
            _listen(rig, vm, f"{_LISTEN} CREATE:{_PATH}")
            timings.baseline.append(timed(lambda: raw(vm)))
            rig.runner.run(vm.run(_CLEAR))
    return timings


def download(rig: Rig) -> Timings:
    def through_files() -> None:
        _require_whole(sum(map(len, sandbox.files.read(_PATH, "stream"))))

    def raw(vm: engine.BareVm) -> None:
        with vm.connect(_PORT) as sock:
            _require_whole(sum(map(len, iter(lambda: sock.recv(len(BLOCK)), b""))))

    rig.serve(pool_size=0)
    timings = Timings([], [])
    with rig.create() as sandbox, rig.bare_vm() as vm:
        sandbox.commands.run(_FILL, timeout=0)
        rig.runner.run(vm.run(_FILL))
        for _ in range(ROUNDS):
            timings.measured.append(timed(through_files))
            _listen(rig, vm, f"OPEN:{_PATH} {_LISTEN}")
            timings.baseline.append(timed(lambda: raw(vm)))
    return timings


def egress(rig: Rig) -> Timings:
    return _fetches(rig, f"http://{ADDRESS}/", {}, SHORT_ROUNDS)


def egress_tls(rig: Rig) -> Timings:
    only_that_name = {"allow_out": [NAME], "deny_out": ["0.0.0.0/0"]}
    target = f"-k --resolve {NAME}:443:{ADDRESS} https://{NAME}/"
    return _fetches(rig, target, only_that_name, LONG_ROUNDS)


def _fetches(rig: Rig, target: str, network: dict[str, list[str]], rounds: int) -> Timings:
    def seconds(printed: str) -> float:
        size, taken = printed.split()
        _require_whole(int(size))
        return float(taken)

    rig.serve(pool_size=0)
    timings = Timings([], [])
    curl = f"curl -fsS -o /dev/null -w '%{{size_download}} %{{time_total}}' {target}"
    with (
        rig.create(network=network) as sandbox,
        rig.bare_vm() as vm,
        vm.listener() as tap,
        rig.origin.serving(tap),
    ):
        for _ in range(rounds):
            timings.measured.append(seconds(sandbox.commands.run(curl, timeout=0).stdout))
            timings.baseline.append(seconds(rig.runner.run(vm.run(curl))))
    return timings


def _listen(rig: Rig, vm: engine.BareVm, ends: str) -> None:
    listening = f"until ss -Hltn | grep -q :{_PORT}; do sleep 0.1; done"
    rig.runner.run(vm.run(f"{_SOCAT} {ends} &> /dev/null & {listening}"))
    time.sleep(0.1)


def _require_whole(size: int) -> None:
    if size != MIB * len(BLOCK):
        raise RuntimeError(f"only {size} bytes arrived")
