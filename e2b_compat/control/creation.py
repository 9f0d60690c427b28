"""The body of a create request, and what it means to the engine."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from e2b_compat.control.network import Network
from e2b_compat.http.errors import ApiError, Unsupported
from engine import OnTimeout, Options, plans

MAX_TIMEOUT_S = 30 * 24 * 3600
MAX_METADATA_BYTES = 64 * 1024

Timeout = Annotated[int, Meta(ge=1, le=MAX_TIMEOUT_S)]
Retention = Annotated[int, Meta(ge=3600, le=100 * 366 * 24 * 3600)]


class AutoResume(msgspec.Struct):
    enabled: bool = False


class Iam(msgspec.Struct):
    tokens: dict[str, Any] | None = None


class NewSandbox(msgspec.Struct, rename="camel"):
    template: str = field(name="templateID")
    timeout: Timeout | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(name="memoryMB", default=None)
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Retention | None = None
    secure: bool | None = None  # Ignored, since every sandbox gets a token.
    allow_internet_access: bool | None = field(name="allow_internet_access", default=None)
    network: Network | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    mcp: dict[str, Any] | None = None
    iam: Iam | None = None
    volume_mounts: list[Any] | None = None

    def options(self, default_timeout_s: int) -> Options:
        self._refuse_stubs()
        network = self.network or Network()
        auto_resume = bool(self.auto_resume and self.auto_resume.enabled)
        on_timeout = OnTimeout.PAUSE if self.auto_pause else OnTimeout.KILL
        if self.auto_pause_memory is False:
            if not self.auto_pause or auto_resume:
                raise ApiError(
                    400, "autoPauseMemory=false needs autoPause, and rules out autoResume"
                )
            on_timeout = OnTimeout.PAUSE_DISK
        return Options(
            timeout_s=self.timeout or default_timeout_s,
            variables=plans.checked_variables(self.env_vars or {}, "envVars"),
            metadata=_within(self.metadata or {}, MAX_METADATA_BYTES, "metadata"),
            on_timeout=on_timeout,
            auto_resume=auto_resume,
            paused_retention_s=self.paused_retention_seconds,
            ingress=network.ingress(),
            egress=network.egress(self.allow_internet_access),
        )

    def _refuse_stubs(self) -> None:
        # With `mcp={}` the SDK sends only the template's name.
        if self.mcp or self.template == "mcp-gateway":
            raise Unsupported("Failed to start MCP gateway: mcp")
        if self.volume_mounts:
            raise Unsupported("volumeMounts")
        if self.iam and self.iam.tokens:
            raise Unsupported("iam (workload identity)")


def _within(pairs: dict[str, str], limit: int, what: str) -> dict[str, str]:
    if sum(len((name + value).encode()) for name, value in pairs.items()) > limit:
        raise ApiError(400, f"{what} is over the limit of {limit} bytes")
    return pairs
