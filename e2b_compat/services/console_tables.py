"""The console's tables, in SQL that suits both SQLite and PostgreSQL."""

MIGRATIONS = (
    """
    -- `key_id` names an API key or the operator. It is empty for a link that is still unused.
    CREATE TABLE sign_ins (hash text PRIMARY KEY, key_id text NOT NULL, expires_at float8 NOT NULL);
    CREATE INDEX sign_ins_by_key ON sign_ins (key_id, expires_at);
    CREATE INDEX sign_ins_by_age ON sign_ins (expires_at);

    CREATE TABLE failed_creates (
        time float8 NOT NULL, team text NOT NULL, key_id text NOT NULL, source text NOT NULL,
        reason text NOT NULL);
    CREATE INDEX failed_creates_by_team ON failed_creates (team, time);
    CREATE INDEX failed_creates_by_age ON failed_creates (time)
    """,
)
