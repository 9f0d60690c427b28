"""Runs the server, from binding its port until its sandboxes are saved."""

import asyncio
import contextlib
import errno
import functools
import gc
import logging
import resource
import signal
import socket
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import uvloop

import engine
from e2b_compat import client_file
from e2b_compat.client_file import ClientFile
from e2b_compat.http.protocol import serving
from e2b_compat.server import hangups, logs, tls
from e2b_compat.server.router import Router
from e2b_compat.services.bundle import MIGRATIONS, Services
from e2b_compat.services.credentials import DEFAULT_TEAM, Credentials
from e2b_compat.services.gaps import Gaps
from e2b_compat.services.metrics import Metrics
from e2b_compat.services.recipes import load_recipe
from e2b_compat.services.teams import Teams
from e2b_compat.settings import BUILT_IN_TEMPLATES, OPTIONAL_TEMPLATES, Settings, UsageError

_log = logging.getLogger(__name__)


def engine_config(settings: Settings) -> engine.EngineConfig:
    def path(text: str | None) -> Path | None:
        return Path(text).resolve() if text else None

    lists = {
        "exceptions": ("egress_allow", "IPv4 networks, such as 10.0.0.0/8 or 10.1.2.3:5432"),
        "blocked": ("egress_block", "IPv4 networks, such as 203.0.113.0/24"),
        "passthrough": ("egress_passthrough", "names, such as example.com or *.example.com"),
        "resolvers": ("egress_resolvers", "IP addresses"),
    }
    given = {argument: getattr(settings, name) for argument, (name, _) in lists.items()}
    for argument, (name, expected) in lists.items():
        for entry in given[argument]:  # One at a time, to tell which is wrong.
            try:
                engine.make_egress_config(**{each: [] for each in lists} | {argument: [entry]})
            except engine.InvalidRequest:
                raise settings.mistake(name, f"a list of {expected}", entry) from None
    return engine.EngineConfig(
        egress=engine.make_egress_config(**given),
        data_dir=settings.data_path,
        cache_dir=path(settings.cache_dir) or settings.data_path / "cache",
        vmm=settings.vmm,
        kernel=path(settings.kernel),
        firecracker_dir=path(settings.firecracker_dir),
        memory_overcommit=settings.memory_overcommit,
        max_sandboxes=settings.max_sandboxes,
        store_size_mib=settings.store_size_mib,
        pool_size=settings.pool_size,
        build_cache_mib=settings.build_cache_mib,
        registry_mirror=settings.registry_mirror,
        store_reserve_mib=settings.store_reserve_mib,
        throughput=engine.Throughput(
            settings.disk_mib_per_s, settings.disk_iops, settings.network_mib_per_s
        ),
        boot_timeout_s=settings.boot_timeout_s,
        restore_timeout_s=settings.restore_timeout_s,
        labels={"/.e2b": "ENV_ID={template}\nTEMPLATE_ID={template}\nBUILD_ID={build}\n"},
    )


def sandbox_variables(record: engine.SandboxRecord) -> dict[str, str]:
    return {
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": record.id,
        "E2B_TEMPLATE_ID": record.template_id,
    }


def serve(settings: Settings) -> None:
    """Return once SIGINT or SIGTERM has stopped the server. SIGHUP reloads its certificate."""
    hangups.catch()
    if settings.log_format == "json":
        logs.use_json()
    config = engine_config(settings)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump would hold secrets.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Interrupts a build cleanly.
    with engine.claim_directory(config.data_dir), _bound(*settings.address) as sockets:
        domain = settings.public_domain(sockets[0].getsockname()[1])
        context = tls.ReloadableContext(functools.partial(_load_certificate, settings, domain))
        backend = engine.choose_backend(config)
        _announce(backend, settings)
        names = (*BUILT_IN_TEMPLATES, *OPTIONAL_TEMPLATES)
        recipes = [load_recipe(name) for name in names if name in settings.templates]
        for recipe in recipes[:1]:  # Here, where Ctrl-C interrupts it.
            engine.build_disk(config.cache_dir, recipe)
        host, port = sockets[0].getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        client = ClientFile(domain, "", host, port, context.ca)
        uvloop.run(_run(config, backend, recipes, sockets, context, client))
    _log.info("Stopped")


def _load_certificate(settings: Settings, domain: str) -> tuple[ssl.SSLContext, str | None]:
    if settings.tls_cert and settings.tls_key:
        return tls.server_context(Path(settings.tls_cert), Path(settings.tls_key)), None
    return tls.issue_private(settings.data_path / "tls", domain.partition(":")[0])


def _announce(backend: engine.Backend, settings: Settings) -> None:
    _log.info("Using %s, because %s", backend, backend.reason)
    if not backend.emulated:
        return
    if settings.vmm == "auto" and not settings.loopback_only:
        raise UsageError(
            f"emulated guests are no security boundary, so {settings.listen} is not served; "
            "listen on localhost, or accept the risk with --vmm qemu"
        )
    _log.warning("Guests are emulated: about 15 times slower, and no security boundary")


async def _run(
    config: engine.EngineConfig,
    backend: engine.Backend,
    recipes: list[engine.Recipe],
    sockets: list[socket.socket],
    context: tls.ReloadableContext,
    client: ClientFile,
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(64))  # A kill must not queue behind slow disks.
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        database = await engine.Database.open(config.data_dir / "api.db", MIGRATIONS)
        stack.push_async_callback(database.close)
        tasks, token_key = engine.Tasks(), engine.read_or_make_key(config.data_dir / "token.key")
        credentials = Credentials(database, token_key, tasks)
        await credentials.load()
        opening = engine.open_engine(config, backend, recipes, sandbox_variables)
        opened, gaps = await stack.enter_async_context(opening), Gaps()
        teams, metrics = Teams(database, opened.quotas.limits, tasks), Metrics(opened, gaps)
        publish = functools.partial(_publish, config.data_dir, client, credentials)
        services = Services(
            opened, credentials, database, client.domain, teams, gaps, metrics, publish, tasks
        )
        stack.push_async_callback(tasks.drain)
        await teams.load()
        await publish()
        stack.enter_context(context.reloading_on_hangup())
        await stack.enter_async_context(serving(Router(services), sockets, context))
        gc.freeze()  # Or every full collection would walk all that was imported and loaded.
        _log.info('Ready at %s. For clients: eval "$(e2b-compat env)"', client.domain)
        await stop.wait()
        _log.info("Stopping")


async def _publish(data_dir: Path, client: ClientFile, credentials: Credentials) -> None:
    earlier, path = ClientFile.read(data_dir), data_dir / client_file.NAME
    if earlier and credentials.team_of(earlier.api_key):
        key = earlier.api_key
    else:
        key = await credentials.new_api_key(DEFAULT_TEAM, "printed by env")
    # A start by root alone, as from systemd, leaves the file with the user who has it.
    owner = (path.stat().st_uid if earlier else 0) or client_file.invoking_uid()
    client = msgspec.structs.replace(client, api_key=key, operator_key=credentials.operator_key)
    if client != earlier or owner != path.stat().st_uid:
        engine.write_durably(path, msgspec.json.encode(client), owner=owner)


@contextlib.contextmanager
def _bound(host: str, port: int) -> Iterator[list[socket.socket]]:
    """Bind at once, to fail before any long build. Nothing listens until the server is ready."""
    with contextlib.ExitStack() as stack:
        sockets: list[socket.socket] = []
        # Resolvers give either loopback address for *.localhost.
        for name in ("127.0.0.1", "::1") if host == "localhost" else (host,):
            try:
                family, _, _, _, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[
                    0
                ]
                sock = stack.enter_context(socket.socket(family))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 120)
                sock.bind(address)
            except OSError as error:
                if sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue  # A host without IPv6.
                raise UsageError(
                    f"cannot listen on {name} port {port}: {error.strerror}; use --listen"
                ) from None
            sockets.append(sock)
            port = sock.getsockname()[1]
        yield sockets
