"""What the request handlers work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from e2b_compat.services.credentials import Credentials
from e2b_compat.services.gaps import Gaps
from e2b_compat.services.metrics import Metrics
from e2b_compat.services.teams import Teams
from engine import Database, Engine, Tasks

MIGRATIONS = (
    """
    CREATE TABLE api_keys (hash TEXT PRIMARY KEY, owner TEXT NOT NULL, created_at REAL NOT NULL);
    CREATE TABLE idempotent_creates (
        owner TEXT NOT NULL, key TEXT NOT NULL, request_hash TEXT NOT NULL,
        created_at REAL NOT NULL, sandbox TEXT, PRIMARY KEY (owner, key)
    );
    CREATE INDEX idempotent_creates_by_age ON idempotent_creates (created_at)
    """,
    """
    CREATE TABLE teams (
        name TEXT PRIMARY KEY, max_sandboxes INTEGER, max_disk_mib INTEGER, created_at REAL NOT NULL
    );
    INSERT INTO teams VALUES ('default', NULL, NULL, strftime('%s'));
    ALTER TABLE api_keys ADD COLUMN label TEXT NOT NULL DEFAULT ''
    """,
)


@dataclass(frozen=True)
class Services:
    engine: Engine
    credentials: Credentials
    database: Database
    domain: str
    teams: Teams
    gaps: Gaps
    metrics: Metrics
    publish: Callable[[], Awaitable[None]]  # Brings the client file up to date.
    tasks: Tasks = field(default_factory=Tasks)
