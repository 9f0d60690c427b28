"""Keeps kernels that are slow to start frozen in the template's memory until their first use."""

import asyncio
import contextlib
import glob
import os
import signal
from pathlib import Path
from typing import NamedTuple

from .context import Context, ignore, sandbox_variables

_FIRST_CELLS = {"java": 'System.out.print("a" + 1);', "r": "1"}
_LEAST_MEMORY_BYTES = 1900 * 2**20  # The spare kernels take about 250 MiB.
# A running kernel would not notice a change in these.
_READ_AT_START = (
    *("CLASSPATH", "JAVA_", "_JAVA_", "JDK_", "R_"),
    *("HOME", "LANG", "LC_", "LD_", "PATH", "TMP", "TZ"),
)
_INSTALLED = ("/var/lib/dpkg/status", "/usr/local/lib/R/site-library", "/root/.R*", "/home/*/.R*")


class _Spare(NamedTuple):
    context: Context
    pids: list[int]
    surroundings: object


_spares: dict[str, _Spare] = {}


async def prepare(cwd: str) -> None:
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < _LEAST_MEMORY_BYTES:
        return
    contexts = [Context(language, cwd) for language in _FIRST_CELLS.keys() - _spares.keys()]
    for context in contexts:
        await context.execute(
            _FIRST_CELLS[context.language], {}, ignore, asyncio.Event(), counted=False
        )
    for context in contexts:
        if pid := context.pid:
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            spare = _Spare(context, [pid, *map(int, children)], _surroundings())
            _signal(spare, signal.SIGSTOP, oom_score_adj=1000)  # First to go if memory runs out.
            _spares[context.language] = spare


def new_context(language: str, cwd: str) -> Context:
    spare = _spares.get(language)
    if spare is None or spare.context.cwd != cwd:
        return Context(language, cwd)
    del _spares[language]
    with contextlib.suppress(OSError):
        # A killed process has no `exe` link, even before it is reaped.
        alive = all(os.readlink(f"/proc/{pid}/exe") for pid in spare.pids)
        if alive and spare.surroundings == _surroundings():
            _signal(spare, signal.SIGCONT, oom_score_adj=0)
            return spare.context
    spare.context.forget_kernel()
    return spare.context


def _signal(spare: _Spare, number: int, oom_score_adj: int) -> None:
    for pid in spare.pids:
        Path(f"/proc/{pid}/oom_score_adj").write_text(str(oom_score_adj))
        os.kill(pid, number)


def _surroundings() -> object:
    variables = {each for each in sandbox_variables().items() if each[0].startswith(_READ_AT_START)}
    changed = {path: os.path.getmtime(path) for each in _INSTALLED for path in glob.glob(each)}
    return variables, changed, sorted(glob.glob("/tmp/Rtmp*"))
