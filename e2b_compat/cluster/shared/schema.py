"""The API layer's tables. `teams` belongs to the engine's records, since nodes read it."""

from e2b_compat.services import console_tables
from engine.cluster import Postgres

TOKEN_KEY, PUBLISHED_KEY = "api/token.key", "api/published.key"  # Their names in the keyring.

_MIGRATIONS = (
    """
    CREATE TABLE api_keys (
        hash text PRIMARY KEY, owner text NOT NULL REFERENCES teams ON DELETE CASCADE,
        created_at float8 NOT NULL, label text NOT NULL, expires_at float8, used_at float8);
    CREATE TABLE api_locks (
        name text PRIMARY KEY, holder uuid NOT NULL, renewed_at timestamptz NOT NULL);

    -- `claim` is set while a front works on the create. A reference to the team would make each
    -- create lock the team's row.
    CREATE TABLE api_creates (
        owner text, key text, request_hash text NOT NULL, created_at float8 NOT NULL, sandbox text,
        claim uuid, renewed_at timestamptz, PRIMARY KEY (owner, key));
    CREATE INDEX api_creates_by_age ON api_creates (created_at);

    -- Every event up to the number `position` has been dealt with. `courier` names a lease.
    CREATE TABLE api_webhooks (
        id text PRIMARY KEY, team text NOT NULL REFERENCES teams ON DELETE CASCADE,
        record text NOT NULL, enabled boolean NOT NULL, position bigint NOT NULL,
        last_attempt bigint NOT NULL DEFAULT 0, courier uuid, renewed_at timestamptz,
        place bigint GENERATED ALWAYS AS IDENTITY);
    CREATE TABLE api_attempts (
        webhook text REFERENCES api_webhooks ON DELETE CASCADE, number bigint,
        event_number bigint NOT NULL, kind text NOT NULL, succeeded boolean NOT NULL,
        time float8 NOT NULL, duration_ms int NOT NULL, record text NOT NULL,
        PRIMARY KEY (webhook, number));
    CREATE INDEX api_attempts_by_event ON api_attempts (webhook, event_number);
    CREATE INDEX api_attempts_by_age ON api_attempts (webhook, time);

    CREATE TABLE api_gaps (
        team text REFERENCES teams ON DELETE CASCADE, kind text, what text, client text,
        count bigint NOT NULL, place bigint GENERATED ALWAYS AS IDENTITY,
        PRIMARY KEY (team, kind, what, client));

    -- It changes with all that fronts keep a copy of. It is random, so that a database restored
    -- from a backup repeats none. A change locks it before any other row, so changes take turns.
    CREATE TABLE api_version (version uuid NOT NULL);
    INSERT INTO api_version VALUES (gen_random_uuid());
    CREATE FUNCTION api_changed() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN UPDATE api_version SET version = gen_random_uuid(); RETURN NULL; END $$;
    CREATE TRIGGER api_changed BEFORE INSERT OR DELETE OR UPDATE ON teams
        EXECUTE FUNCTION api_changed();
    CREATE TRIGGER api_changed BEFORE INSERT OR DELETE OR UPDATE OF owner, expires_at ON api_keys
        EXECUTE FUNCTION api_changed();
    CREATE TRIGGER api_changed BEFORE INSERT OR DELETE OR UPDATE OF record ON api_webhooks
        EXECUTE FUNCTION api_changed();

    INSERT INTO teams (name, created_at) VALUES ('default', extract(epoch FROM now()))
        ON CONFLICT DO NOTHING
    """,
)


async def migrate_api(database: Postgres) -> None:
    """The engine's records must have been migrated first."""
    await database.migrate("api", _MIGRATIONS)
    await database.migrate("console", console_tables.MIGRATIONS)
