"""What the request handlers work with."""

from dataclasses import dataclass, field

from e2b_compat.credentials import Credentials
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
)


@dataclass(frozen=True)
class Services:
    engine: Engine
    credentials: Credentials
    database: Database
    domain: str
    tasks: Tasks = field(default_factory=Tasks)
