"""The tables of a cluster's records, nodes and leases.

As in SQLite, the JSON in the column `record` is the truth. Nothing that every create changes is
kept in one row, since commits that change the same row wait for each other.
"""

from engine.cluster.postgres import Postgres

_MIGRATIONS = (
    """
    -- `wish` is the operator's. `report` is what the node said of itself at `seen_at`.
    CREATE TABLE nodes (
        id text PRIMARY KEY, name text NOT NULL, address text NOT NULL, port int NOT NULL,
        wish text NOT NULL DEFAULT 'open', report text NOT NULL, seen_at timestamptz NOT NULL)
        WITH (fillfactor = 30);
    CREATE TABLE leases (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, node text NOT NULL UNIQUE,
        expires timestamptz NOT NULL) WITH (fillfactor = 30);
    CREATE TABLE fronts (
        address text, port int, seen_at timestamptz NOT NULL, PRIMARY KEY (address, port));
    -- Since when most nodes have been heard without a break, as of the last look.
    CREATE TABLE calm (since timestamptz NOT NULL, looked_at timestamptz NOT NULL);
    INSERT INTO calm VALUES (now(), now());
    -- Work that one node does for all, such as booting a template.
    CREATE TABLE turns (
        name text PRIMARY KEY, lease bigint NOT NULL REFERENCES leases ON DELETE CASCADE,
        expires timestamptz NOT NULL);

    -- Versions, by which a node learns what has changed. Deletions up to `forgotten` left no row.
    -- `joining` names the machine whose data is being moved in.
    CREATE TABLE versions (
        catalog bigint NOT NULL, forgotten bigint NOT NULL, teams bigint NOT NULL,
        joining text);
    INSERT INTO versions VALUES (0, 0, 1);
    CREATE TABLE teams (
        name text PRIMARY KEY, max_sandboxes bigint, max_disk_mib bigint, max_memory_mib bigint,
        max_vcpus bigint, max_timeout_s bigint, suspended boolean NOT NULL DEFAULT false,
        created_at float8 NOT NULL);
    CREATE FUNCTION raise_teams_version() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE versions SET teams = teams + 1; RETURN NULL; END $$;
    CREATE TRIGGER version AFTER INSERT OR UPDATE OR DELETE ON teams
        EXECUTE FUNCTION raise_teams_version();

    -- Templates and secrets. A deleted one keeps a row with no record for a day.
    CREATE TABLE catalog (
        kind text, id text, number bigint GENERATED ALWAYS AS IDENTITY, owner text NOT NULL,
        name text, record text, checkpoints text[] NOT NULL, version bigint NOT NULL,
        changed_at timestamptz NOT NULL DEFAULT now(), PRIMARY KEY (kind, id));
    CREATE UNIQUE INDEX ON catalog (kind, owner, name);
    CREATE INDEX ON catalog (version);
    CREATE INDEX ON catalog USING gin (checkpoints);
    CREATE INDEX ON catalog (changed_at) WHERE record IS NULL;
    CREATE TABLE spawns (template_id text PRIMARY KEY, number bigint NOT NULL, last_at float8);

    -- `node` ran it last. `serial` orders the writes of one lease, so that none lands late.
    CREATE TABLE sandboxes (
        id text COLLATE "C" PRIMARY KEY, number bigint GENERATED ALWAYS AS IDENTITY,
        owner text NOT NULL, record text NOT NULL, state text NOT NULL, started_at float8 NOT NULL,
        deadline float8, checkpoint_id text NOT NULL, vcpus int NOT NULL, memory_mib int NOT NULL,
        labels bigint[] NOT NULL, lease bigint REFERENCES leases ON DELETE SET NULL,
        serial bigint NOT NULL DEFAULT 0, node text);
    CREATE INDEX ON sandboxes (owner, started_at, id);
    CREATE INDEX ON sandboxes (owner, started_at, id) INCLUDE (vcpus, memory_mib)
        WHERE state <> 'paused';
    CREATE INDEX ON sandboxes USING gin (labels);
    CREATE INDEX ON sandboxes (checkpoint_id, owner);
    CREATE INDEX ON sandboxes (lease) WHERE lease IS NOT NULL;
    CREATE INDEX ON sandboxes (state) WHERE lease IS NULL AND state <> 'paused';
    CREATE INDEX ON sandboxes (deadline) WHERE state = 'paused' AND deadline IS NOT NULL;

    CREATE TABLE jobs (
        id text PRIMARY KEY, number bigint GENERATED ALWAYS AS IDENTITY, owner text NOT NULL,
        record text NOT NULL, finished boolean NOT NULL,
        lease bigint REFERENCES leases ON DELETE SET NULL, node text);
    CREATE INDEX ON jobs (owner, number);
    CREATE INDEX ON jobs (node);
    CREATE INDEX ON jobs (lease) WHERE NOT finished;
    CREATE TABLE losses (
        id text PRIMARY KEY, number bigint GENERATED ALWAYS AS IDENTITY, owner text NOT NULL,
        record text NOT NULL, lost_at timestamptz NOT NULL DEFAULT now());
    CREATE INDEX ON losses (lost_at);
    CREATE TABLE layers (
        id text PRIMARY KEY, number bigint GENERATED ALWAYS AS IDENTITY, owner text NOT NULL,
        record text NOT NULL, checkpoint_id text NOT NULL);
    CREATE INDEX ON layers (checkpoint_id);
    CREATE TABLE events (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL,
        owner text NOT NULL, record text NOT NULL);

    -- The checkpoints that an owner's sandboxes and templates have named, and what each was
    -- charged. Holders are not counted: once one has `let_go`, the records are asked.
    CREATE TABLE holds (
        checkpoint_id text, owner text, let_go boolean NOT NULL DEFAULT false, windows bigint[],
        PRIMARY KEY (checkpoint_id, owner));
    CREATE INDEX ON holds (owner) WHERE let_go OR windows IS NULL;
    CREATE FUNCTION is_held(text, text) RETURNS boolean LANGUAGE sql STABLE AS $$
        SELECT EXISTS (SELECT FROM sandboxes WHERE checkpoint_id = $1 AND owner = $2)
            OR EXISTS (SELECT FROM catalog WHERE checkpoints @> ARRAY[$1] AND owner = $2) $$;
    CREATE TABLE windows (
        owner text, number bigint, charges int NOT NULL, PRIMARY KEY (owner, number));
    -- An owner's totals are the sums of its rows.
    CREATE TABLE totals (
        owner text, shard int, paused bigint NOT NULL, windows bigint NOT NULL,
        PRIMARY KEY (owner, shard));
    CREATE FUNCTION add_to_totals(text, bigint, bigint) RETURNS void LANGUAGE sql AS $$
        INSERT INTO totals VALUES ($1, pg_backend_pid() % 16, $2, $3) ON CONFLICT (owner, shard)
            DO UPDATE SET paused = totals.paused + $2, windows = totals.windows + $3 $$;

    CREATE FUNCTION follow_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF (OLD.owner, OLD.checkpoint_id) IS DISTINCT FROM (NEW.owner, NEW.checkpoint_id) THEN
            UPDATE holds SET let_go = true
                WHERE checkpoint_id = OLD.checkpoint_id AND owner = OLD.owner AND NOT let_go;
            IF TG_OP <> 'DELETE' THEN
                INSERT INTO holds VALUES (NEW.checkpoint_id, NEW.owner) ON CONFLICT DO NOTHING;
            END IF;
        END IF;
        IF OLD.state = 'paused' THEN PERFORM add_to_totals(OLD.owner, -1, 0); END IF;
        IF NEW.state = 'paused' THEN PERFORM add_to_totals(NEW.owner, 1, 0); END IF;
        RETURN NULL; END $$;
    CREATE TRIGGER follow AFTER INSERT OR UPDATE OF record OR DELETE ON sandboxes
        FOR EACH ROW EXECUTE FUNCTION follow_sandbox();
    CREATE FUNCTION follow_template() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE holds SET let_go = true WHERE checkpoint_id = ANY (OLD.checkpoints)
            AND owner = OLD.owner AND NOT let_go
            AND (OLD.owner <> NEW.owner OR checkpoint_id <> ALL (NEW.checkpoints));
        INSERT INTO holds SELECT unnest(NEW.checkpoints), NEW.owner ON CONFLICT DO NOTHING;
        RETURN NULL; END $$;
    CREATE TRIGGER follow AFTER INSERT OR UPDATE ON catalog
        FOR EACH ROW EXECUTE FUNCTION follow_template()
    """,
)


async def migrate_records(database: Postgres) -> None:
    await database.migrate("records", _MIGRATIONS)
