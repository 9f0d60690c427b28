"""Debian's PostgreSQL, in a directory of its own."""

import asyncio
import contextlib
import itertools
import os
import pwd
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import asyncpg

from e2b_compat.server.launcher import children_of
from tests.support import assets
from tests.support.server import free_port
from tests.support.waiting import eventually

NOBODY = pwd.getpwnam("nobody")


class Postgres:
    """It trusts every client, so it belongs in a namespace with no way out.

    `prefix` is a command that enters another namespace, in which `host` is an address.
    """

    def __init__(self, home, host="127.0.0.1", port=None, prefix=(), durable=False):
        self.home, self.host, self.port, self.prefix = home, host, port or free_port(), prefix
        self.process, self.numbers, self.durable = None, itertools.count(), durable

    def __enter__(self):
        programs = assets.postgresql()
        root = programs.parents[4]
        self.home.mkdir(parents=True)
        os.chown(self.home, NOBODY.pw_uid, NOBODY.pw_gid)
        # The cache is closed to other users, and PostgreSQL refuses to run as root.
        subprocess.run(["cp", "-a", root / "usr", self.home], check=True)
        self.programs = self.home / programs.relative_to(root)
        initdb = ["-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        assert self.spawn("initdb", *initdb).wait() == 0, (self.home / "log").read_text()
        (self.home / "data/pg_hba.conf").write_text("host all all all trust\nlocal all all trust\n")
        return self.start()

    def __exit__(self, *_):
        self.crash()

    def spawn(self, program, *arguments):
        user = ["setpriv", f"--reuid={NOBODY.pw_uid}", f"--regid={NOBODY.pw_gid}", "--clear-groups"]
        with (self.home / "log").open("ab") as log:
            command = [*self.prefix, *user, self.programs / program, *arguments]
            return subprocess.Popen(command, cwd=self.home, stdout=log, stderr=log)

    def start(self):
        def ready():
            assert self.process.poll() is None, (self.home / "log").read_text()[-3000:]
            try:
                return self.query("SELECT 1")
            except (OSError, asyncpg.PostgresError):
                return False

        place = ["-D", "data", "-h", self.host, "-p", str(self.port), "-k", str(self.home)]
        self.process = self.spawn("postgres", *place, *([] if self.durable else ["-F"]))
        eventually(ready, timeout=120)
        return self

    def crash(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    @contextlib.contextmanager
    def crashed(self):
        self.crash()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """It accepts connections and data, and answers nothing."""

        def tell(pids, number):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

        first = self.process.pid
        tell([first], signal.SIGSTOP)
        others = children_of(first)
        tell(others, signal.SIGSTOP)
        try:
            yield
        finally:
            tell([first, *others], signal.SIGCONT)

    def query(self, sql, *values, database="postgres"):
        """Return the rows. This goes through the server's socket file, so no partition stops it."""

        async def run():
            place = {"host": str(self.home), "port": self.port}
            connection = await asyncpg.connect(user="test", database=database, **place)
            try:
                return [tuple(row) for row in await connection.fetch(sql, *values)]
            finally:
                await connection.close()

        with ThreadPoolExecutor(1) as thread:  # The caller may have an event loop running.
            return thread.submit(asyncio.run, run()).result()

    def new_database(self, name=None):
        name = name or f"test{next(self.numbers)}"
        self.query(f"CREATE DATABASE {name}")
        return f"postgresql://test@{self.host}:{self.port}/{name}"
