"""The operations on sandboxes. Each runs to its end even if its caller is cancelled."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from engine.errors import (
    EngineError,
    GuestUnavailable,
    GuestUnresponsive,
    InvalidRequest,
    NotFound,
    SandboxPaused,
    SavedUnresponsive,
    ShuttingDown,
    StepFailed,
)
from engine.guest.client import Guest
from engine.records import (
    DEFAULT_TAG,
    FORK_OF,
    OPERATOR,
    REQUEST,
    Build,
    Cause,
    Egress,
    Loss,
    OnTimeout,
    Options,
    SandboxRecord,
    State,
    new_build_id,
    new_id,
)
from engine.sandboxes.index import Place
from engine.sandboxes.lifecycle import Change, allows
from engine.sandboxes.quotas import Quotas
from engine.sandboxes.sandbox import Sandbox
from engine.sandboxes.transitions import Transitions, retention_s
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import Checkpoint
from engine.store.tables import Tables
from engine.templates.booting import Booter
from engine.templates.built_ins import BuiltIns
from engine.templates.catalog import Catalog, Tagged
from engine.util.failpoints import failpoint
from engine.util.tasks import Tasks, outcome
from engine.vm.pool import Pool

_MIN_AUTO_RESUME_S = 300
_log = logging.getLogger(__name__)


class Spawns(NamedTuple):
    number: int = 0
    last_at: float | None = None


class Sandboxes:
    def __init__(
        self,
        tables: Tables,
        store: CheckpointStore,
        catalog: Catalog,
        built_ins: BuiltIns,
        booter: Booter,
        pool: Pool,
        quotas: Quotas,
        transitions: Transitions,
        tasks: Tasks,
    ) -> None:
        self._tables, self._store, self._catalog = tables, store, catalog
        self._built_ins, self._booter, self._pool = built_ins, booter, pool
        self._quotas, self._transitions, self._tasks = quotas, transitions, tasks
        self.spawns: dict[str, Spawns] = {}  # By template, since the server started.

    def find(self, sandbox_id: str) -> Sandbox | None:
        """Look up a sandbox whoever owns it."""
        return self._transitions.index.find(sandbox_id)

    def get(self, owner: str, sandbox_id: str) -> Sandbox:
        return self._if_owned(self.find(sandbox_id), owner, sandbox_id)

    async def load(self, owner: str, sandbox_id: str) -> Sandbox:
        """Do what `get` does, through the repository's async interface."""
        return self._if_owned(await self._transitions.index.load(sandbox_id), owner, sandbox_id)

    def owned_by(
        self, owner: str, after: Place | None = None, *, ascending: bool = False
    ) -> Iterator[Sandbox]:
        """Yield the owner's sandboxes by start time and id. Do not await while iterating."""
        return self._transitions.index.owned_by(owner, after, ascending)

    async def create(
        self,
        owner: str,
        template: str,
        options: Options,
        *,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        cause: Cause = REQUEST,
    ) -> Sandbox:
        async def work() -> list[Sandbox]:
            with _logging_failure(owner, f"A create from {template[:200]!r}"):
                self._quotas.require_timeout(owner, options.timeout_s)
                await self._quotas.require_disk(owner)
                source = self._built_ins.resolve(owner, template)
                with self._catalog.using(source):
                    return [await self._create(owner, source, options, vcpus, memory_mib, cause)]

        sandbox = (await self._or_discard(work()))[0]
        assert isinstance(sandbox, Sandbox)
        return sandbox

    async def fork(
        self, sandbox: Sandbox, count: int, timeout_s: float, cause: Cause = REQUEST
    ) -> Sequence[Sandbox | EngineError]:
        """Start `count` copies from one checkpoint. Each succeeds or fails by itself."""
        origin = replace(cause, detail=FORK_OF + sandbox.id)
        saving = replace(cause, detail="for a fork", forks=tuple(new_id("i") for _ in range(count)))

        async def child(checkpoint: Checkpoint, copy_id: str) -> Sandbox | EngineError:
            copy = Sandbox(replace(sandbox.record, id=copy_id, started_at=time.time()))
            try:
                with _logging_failure(copy.record.owner, f"A fork of {sandbox.id}"):
                    await self._run_new(
                        copy, checkpoint, boot=False, timeout_s=timeout_s, cause=origin
                    )
            except EngineError as error:
                return error
            copy.log(f"Sandbox forked from {sandbox.id}")
            return copy

        async def work() -> Sequence[Sandbox | EngineError]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(
                    _logging_failure(sandbox.record.owner, f"A fork of {sandbox.id}")
                )
                self._quotas.require_timeout(sandbox.record.owner, timeout_s)
                await self._quotas.require_disk(sandbox.record.owner)
                async with (
                    self._changing(sandbox, Change.SAVE),
                    self._transitions.checkpoint(sandbox, memory=True, cause=saving) as saved,
                ):
                    stack.enter_context(self._store.pinned(saved.id))
                return await asyncio.gather(*(child(saved, each) for each in saving.forks))

        return await self._or_discard(work())

    async def kill(self, sandbox: Sandbox, cause: Cause = REQUEST) -> None:
        async def work() -> None:
            async with self._changing(sandbox, Change.END):
                await self._transitions.remove(sandbox, cause)

        await self._tasks.complete(work())

    async def kill_if_paused(self, sandbox: Sandbox, before: float) -> bool:
        async def work() -> bool:
            async with self._transitions.index.exclusive(sandbox):
                stale = sandbox.paused and (sandbox.record.paused_at or 0) <= before
                if stale and not sandbox.gone:
                    await self._transitions.remove(sandbox, Cause.asked(OPERATOR, "pruned"))
                return stale

        return await self._tasks.complete(work())

    async def set_timeout(
        self, sandbox: Sandbox, timeout_s: float, *, only_extend: bool = False
    ) -> None:
        async def work() -> None:
            async with self._changing(sandbox, Change.ADJUST):
                lifetime_s = self._capped_timeout(sandbox, timeout_s)
                if not only_extend or lifetime_s > sandbox.remaining_s:
                    await self._transitions.commit(sandbox, sandbox.record, lifetime_s)

        await self._tasks.complete(work())

    async def set_paused_retention(self, sandbox: Sandbox, seconds: int | None) -> None:
        async def work() -> None:
            async with self._changing(sandbox, Change.SET_RETENTION):
                record = sandbox.record
                record = replace(
                    record, options=replace(record.options, paused_retention_s=seconds)
                )
                lifetime_s = retention_s(record) if sandbox.paused else None
                await self._transitions.commit(
                    sandbox, record, lifetime_s, Cause(detail="a new retention")
                )

        await self._tasks.complete(work())

    async def set_egress(self, sandbox: Sandbox, egress: Egress) -> None:
        """Replace the network policy, and return once the flows that it forbids are cut."""

        async def work() -> None:
            async with self._changing(sandbox, Change.ADJUST):
                await self._transitions.set_egress(sandbox, egress)

        await self._tasks.complete(work())

    async def pause(
        self, sandbox: Sandbox, *, memory: bool = True, strict: bool = False, cause: Cause = REQUEST
    ) -> None:
        async def work() -> None:
            async with self._changing(sandbox, Change.PAUSE):
                await self._transitions.pause(
                    sandbox, memory=memory, strict=strict or not memory, cause=cause
                )

        await self._tasks.complete(work())

    async def connect(
        self,
        sandbox: Sandbox,
        timeout_s: float,
        *,
        reboot: bool = False,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        on_timeout: OnTimeout | None = None,
        cause: Cause = REQUEST,
    ) -> bool:
        """Make sure it runs for at least `timeout_s`. Return whether it had to be resumed; only
        then do the other arguments apply."""

        async def work() -> bool:
            async with self._changing(sandbox, Change.CONNECT):
                record = sandbox.record
                shape = record.shape.resized(vcpus, memory_mib)
                if sandbox.machine:
                    if shape != record.shape:
                        raise InvalidRequest("a running sandbox cannot change shape")
                    if (
                        lifetime_s := self._capped_timeout(sandbox, timeout_s)
                    ) > sandbox.remaining_s:
                        await self._transitions.commit(sandbox, record, lifetime_s, cause)
                    return False
                options = replace(
                    record.options, on_timeout=on_timeout or record.options.on_timeout
                )
                record = replace(record, shape=shape, options=options)
                await self._resume(sandbox, record, reboot, timeout_s, cause)
                return True

        return await self._tasks.complete(work())

    async def snapshot(self, sandbox: Sandbox, name: str | None, *, memory: bool = True) -> Tagged:
        owner = sandbox.record.owner
        _, name, tag = self._catalog.check_name(owner, name) if name else (None, None, None)

        async def work() -> Tagged:
            await self._quotas.require_disk(owner)
            async with (
                self._changing(sandbox, Change.SAVE),
                self._transitions.checkpoint(
                    sandbox, memory=memory, cause=Cause(detail="for a snapshot")
                ) as saved,
            ):
                build = Build(
                    id=new_build_id(),
                    checkpoint_id=saved.id,
                    shape=sandbox.record.shape,
                    disk_mib=saved.disk_mib,
                    environment=sandbox.record.environment,
                    created_at=time.time(),
                    tagged_at=time.time(),
                    source_sandbox=sandbox.id,
                )
                await failpoint("snapshot.naming")
                template = await self._catalog.add(owner, name, {tag or DEFAULT_TAG: build})
            sandbox.log("Snapshot taken")
            return Tagged(template, tag or DEFAULT_TAG)

        return await self._tasks.complete(work())

    async def roll_back(self, sandbox: Sandbox, snapshot: str) -> None:
        """Return a sandbox to the state of one of its snapshots. A paused one stays paused."""

        async def work() -> None:
            async with self._changing(sandbox, Change.ROLL_BACK):
                record = sandbox.record
                source = self._catalog.resolve(record.owner, snapshot)
                build = source.build
                started_from = build.source_sandbox and source.template.id == record.template_id
                if build.source_sandbox != sandbox.id and not started_from:
                    raise InvalidRequest(f"'{snapshot}' is not a snapshot of sandbox {sandbox.id}")
                with self._catalog.using(source):
                    saved = await self._store.load(build.checkpoint_id, record.owner)
                    record = replace(record, shape=build.shape, checkpoint_id=saved.id)
                    record = replace(
                        record,
                        has_memory=saved.has_memory,
                        unresponsive_at_pause=False,
                        damaged=False,
                    )
                    cause = Cause(detail=f"a rollback to {snapshot}")
                    if sandbox.machine:
                        await self._run(sandbox, record, saved, not saved.has_memory, None, cause)
                    else:
                        await self._transitions.commit(sandbox, record, cause=cause)
                sandbox.log(f"Sandbox rolled back to {snapshot}")

        await self._tasks.complete(work())

    def variables(self, sandbox: Sandbox) -> dict[str, str]:
        return self._transitions.identity(sandbox.record).variables

    def wakes_on_traffic(self, sandbox: Sandbox) -> bool:
        return sandbox.record.wakes_on_traffic

    async def reach(self, sandbox: Sandbox, *, reading: bool = False) -> Guest:
        """Return the guest once no change is under way, resuming a sandbox that wakes on traffic.

        The guest refuses every call if it is stalled, or is damaged and the caller not `reading`.
        """
        if sandbox.serving and sandbox.machine:
            return sandbox.machine.guest_for_clients(reading=reading)

        async def work() -> Guest:
            async with self._changing(sandbox, Change.CONNECT):
                if sandbox.paused and self.wakes_on_traffic(sandbox):
                    timeout_s = max(sandbox.record.options.timeout_s, _MIN_AUTO_RESUME_S)
                    await self._resume(sandbox, sandbox.record, False, timeout_s, Cause("traffic"))
                if sandbox.machine is None:
                    raise SandboxPaused(f"sandbox {sandbox.id} is paused")
                return sandbox.machine.guest_for_clients(reading=reading)

        return await self._tasks.complete(work())

    async def _create(
        self,
        owner: str,
        source: Tagged,
        options: Options,
        vcpus: int | None,
        memory_mib: int | None,
        cause: Cause,
    ) -> Sandbox:
        template, build = source.template, source.build
        shape = build.shape.resized(vcpus, memory_mib)
        build.ceiling.check(shape)
        checkpoint = await self._booter.checkpoint(source, shape)
        variables = {**build.environment.variables, **options.variables}
        record = SandboxRecord(
            id=new_id("i"),
            owner=owner,
            template_id=template.id,
            template_name=template.name,
            options=replace(options, variables={}),
            environment=replace(build.environment, variables=variables),
            shape=shape,
            disk_mib=checkpoint.disk_mib,
            state=State.RUNNING,
            checkpoint_id=checkpoint.id,
            started_at=time.time(),
            deadline=None,
            build_id=build.id,
        )
        sandbox = Sandbox(record)
        await self._run_new(
            sandbox,
            checkpoint,
            boot=not checkpoint.has_memory,
            timeout_s=options.timeout_s,
            cause=cause,
        )
        sandbox.log(f"Sandbox created from {template.name or template.id}")
        if not build.source_sandbox:  # A snapshot's processes must not run before it is asked for.
            self._pool.stock(checkpoint, build.environment)
        spawns = self.spawns.get(template.id, Spawns())
        self.spawns[template.id] = Spawns(spawns.number + 1, record.started_at)
        return sandbox

    async def _run_new(
        self, sandbox: Sandbox, source: Checkpoint, *, boot: bool, timeout_s: float, cause: Cause
    ) -> None:
        sandbox.new = True
        async with self._changing(sandbox, Change.START):
            await self._run(sandbox, sandbox.record, source, boot, timeout_s, cause)

    async def _run(
        self,
        sandbox: Sandbox,
        record: SandboxRecord,
        source: Checkpoint,
        boot: bool,
        timeout_s: float | None,
        cause: Cause,
    ) -> None:
        async with self._quotas.one_more_running(record.owner, record.shape, record.id):
            await self._transitions.run(
                sandbox, record, source, boot=boot, timeout_s=timeout_s, cause=cause
            )

    def _capped_timeout(self, sandbox: Sandbox, timeout_s: float) -> float:
        capped_s = self._quotas.capped_timeout(sandbox.record.owner, timeout_s)
        if capped_s < timeout_s:
            sandbox.note(f"The timeout was cut to the team's limit of {capped_s} s", "warn")
        return capped_s

    async def _resume(
        self, sandbox: Sandbox, record: SandboxRecord, reboot: bool, timeout_s: float, cause: Cause
    ) -> None:
        try:
            record = replace(record, started_at=time.time())
            async with self._quotas.one_more_running(record.owner, record.shape, record.id):
                timeout_s = self._capped_timeout(sandbox, timeout_s)
                await self._transitions.resume(
                    sandbox, record, boot=reboot, timeout_s=timeout_s, cause=cause
                )
        except (GuestUnresponsive, GuestUnavailable) as error:
            if reboot or not record.unresponsive_at_pause:
                raise
            raise SavedUnresponsive(
                f"the daemon of sandbox {sandbox.id} did not answer when it was paused, and does "
                "not now; its disk can still be booted"
            ) from error

    async def _or_discard(
        self, work: Coroutine[Any, Any, Sequence[Sandbox | EngineError]]
    ) -> Sequence[Sandbox | EngineError]:
        """Await new sandboxes. If the caller gives up, kill them, as nobody has their ids."""
        task = self._tasks.begin(work)

        async def discard() -> None:
            for sandbox in await outcome(task):
                if isinstance(sandbox, Sandbox):
                    async with self._transitions.index.exclusive(sandbox):
                        if not sandbox.gone:
                            await self._transitions.remove(sandbox, Cause("abandoned"))

        try:
            return await outcome(task)
        except asyncio.CancelledError:
            self._tasks.spawn(discard())
            raise

    @contextlib.asynccontextmanager
    async def _changing(self, sandbox: Sandbox, change: Change) -> AsyncIterator[None]:
        """Hold the sandbox's lock, or refuse if its state does not allow the change."""
        index = self._transitions.index
        async with index.exclusive(sandbox, even_if_suspended=change is Change.END):
            if sandbox.record.state is State.SUSPENDED and self._tasks.closing:
                raise ShuttingDown("the server is stopping")
            if not allows(sandbox.phase, change):
                if sandbox.gone or sandbox.new:
                    raise self._missing(sandbox.record.owner, sandbox.id)
                raise SandboxPaused(f"sandbox {sandbox.id} is paused")
            yield

    def _if_owned(self, sandbox: Sandbox | None, owner: str, sandbox_id: str) -> Sandbox:
        if sandbox is None or sandbox.record.owner != owner:
            raise self._missing(owner, sandbox_id)
        return sandbox

    def _missing(self, owner: str, sandbox_id: str) -> NotFound:
        return no_such_sandbox(owner, sandbox_id, self._tables.losses.rows.get(sandbox_id))


def no_such_sandbox(owner: str, sandbox_id: str, loss: Loss | None) -> NotFound:
    why = f"was lost: {loss.reason}" if loss and loss.owner == owner else "does not exist"
    return NotFound(f"sandbox {sandbox_id[:64]!r} {why}")


@contextlib.contextmanager
def _logging_failure(owner: str, what: str) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        # A failed command's message quotes the user, so it stays out of the server's log.
        why = "its template's commands fail" if isinstance(error, StepFailed) else str(error)
        _log.warning(
            "%s failed for team %s: %r", what, owner, why, extra={"fields": {"team": owner}}
        )
        raise
