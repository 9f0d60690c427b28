import { Plus, Trash2 } from "lucide-preact";
import { Link } from "wouter-preact";
import { call, url } from "../api";
import { MIB, bytes, count, duration } from "../format";
import { SLOW_MS, useApi } from "../queries";
import { Action, change } from "../ui/actions";
import { type Answers, ask, askFirst } from "../ui/dialogs";
import { Loaded } from "../ui/Loaded";
import { Badge, Check, Field, Header, Meter, None } from "../ui/parts";
import { Table } from "../ui/Table";

const LIMITS = {
  max_sandboxes: "Running sandboxes",
  max_vcpus: "vCPUs",
  max_memory_mib: "Memory, in MiB",
  max_disk_mib: "Disk, in MiB",
  max_timeout_s: "Longest timeout, in seconds",
};
type Limit = keyof typeof LIMITS;
export type Team = Record<Limit, number | null> & {
  name: string;
  suspended: boolean;
  running: number;
  paused: number;
  vcpus: number;
  memory_mib: number;
  disk_mib: number;
};

export const useTeams = () => useApi<Team[]>("/console/teams", SLOW_MS / 2);
const mib = (value: number) => bytes(value * MIB);
const pathOf = (team: Team) => `/operator/teams/${team.name}`;

function against(used: number, limit: number | null, format = count) {
  if (limit === null) return <span class="nowrap">{format(used)}</span>;
  return (
    <Meter part={limit ? used / limit : 1}>
      {format(used)} <span class="muted">of {format(limit)}</span>
    </Meter>
  );
}

export function Teams() {
  return (
    <>
      <Header title="Teams" about="What each team uses now, against its limits">
        <Action primary does={askToCreate}>
          <Plus aria-hidden /> New team
        </Action>
      </Header>
      <Loaded from={useTeams()}>
        {(teams) => (
          <Table
            label="Teams"
            rows={teams}
            keyOf={(it) => it.name}
            empty={null}
            columns={{
              Team: (it) => (
                <>
                  <Link href={url("/sandboxes", { team: it.name })}>{it.name}</Link>{" "}
                  {it.suspended && <Badge tone="bad">Suspended</Badge>}
                </>
              ),
              Running: (it) => against(it.running, it.max_sandboxes),
              Paused: (it) => count(it.paused),
              vCPUs: (it) => against(it.vcpus, it.max_vcpus),
              Memory: (it) => against(it.memory_mib, it.max_memory_mib, mib),
              Disk: (it) => against(it.disk_mib, it.max_disk_mib, mib),
              "Longest timeout": (it) =>
                it.max_timeout_s ? duration(it.max_timeout_s * 1000) : <None />,
              Actions: (it) => (
                <>
                  <Action does={() => askForLimits(it)}>Limits</Action>
                  <Action does={() => toggleSuspension(it)}>
                    {it.suspended ? "Unsuspend" : "Suspend"}
                  </Action>
                  {it.name !== "default" && (
                    <Action quiet label={`Delete ${it.name}`} does={() => askToDelete(it)}>
                      <Trash2 aria-hidden />
                    </Action>
                  )}
                </>
              ),
            }}
          />
        )}
      </Loaded>
    </>
  );
}

const limitFields = (team?: Team) => (
  <div class="columns">
    {Object.entries(LIMITS).map(([name, label]) => (
      <Field
        key={name}
        {...{ name, label }}
        type="number"
        min={0}
        placeholder="No limit"
        defaultValue={team?.[name as Limit] ?? ""}
      />
    ))}
  </div>
);

const limitsIn = (answers: Answers) =>
  Object.fromEntries(
    Object.keys(LIMITS).map((name) => [name, answers(name) ? Number(answers(name)) : null]),
  );

function askToCreate() {
  ask({
    title: "New team",
    verb: "Create",
    body: (
      <>
        <Field
          label="Name"
          name="name"
          required
          hint="Lower-case letters, digits, dashes and underscores."
        />
        {limitFields()}
      </>
    ),
    does: (answers) =>
      call("POST", "/operator/teams", { name: answers("name").trim(), ...limitsIn(answers) }),
  });
}

function askForLimits(team: Team) {
  ask({
    title: `Limits of team ${team.name}`,
    verb: "Save",
    body: limitFields(team),
    does: (answers) => call("PATCH", pathOf(team), limitsIn(answers)),
  });
}

function toggleSuspension(team: Team) {
  const toggle = () => call("PATCH", pathOf(team), { suspended: !team.suspended });
  if (team.suspended) return change(toggle);
  const warning = "Its keys stop working, its sandboxes are paused, and its builds are cancelled.";
  askFirst(`Suspend team ${team.name}?`, warning, "Suspend", toggle);
}

function askToDelete(team: Team) {
  ask({
    title: `Delete team ${team.name}?`,
    verb: "Delete",
    danger: true,
    body: (
      <>
        <p>Its keys, webhooks and history are deleted for good. The record of its usage stays.</p>
        <Check label="Also delete its sandboxes, templates, snapshots and secrets" name="force" />
      </>
    ),
    does: (answers) => call("DELETE", url(pathOf(team), { force: Boolean(answers("force")) })),
  });
}
