"""Getting a request through to a guest, whatever state its sandbox is in."""

from e2b_compat.http.errors import sandbox_not_found
from e2b_compat.services.bundle import Services
from engine import Guest, NotFound, Sandbox, SandboxPaused


def require_reachable(services: Services, sandbox: Sandbox) -> None:
    """Comes before any token is checked, since clients read this 502 as "not running"."""
    changing = sandbox.lock.locked()
    if sandbox.paused and not changing and not services.engine.sandboxes.wakes_on_traffic(sandbox):
        raise sandbox_not_found(sandbox.id)


async def reach(services: Services, sandbox: Sandbox, *, reading: bool = False) -> Guest:
    """Comes after the token is checked, since it may resume the sandbox."""
    try:
        return await services.engine.sandboxes.reach(sandbox, reading=reading)
    except (NotFound, SandboxPaused):
        raise sandbox_not_found(sandbox.id) from None
