import { Camera, GitFork, Pause, Play, Timer, Trash2 } from "lucide-preact";
import { navigate } from "wouter-preact/use-browser-location";
import { call, url } from "../api";
import { now, pairs, plural } from "../format";
import { useApi } from "../queries";
import type { Snapshot, Template } from "../templates/model";
import { Action, change, tell } from "../ui/actions";
import { type Answers, ask, askFirst } from "../ui/dialogs";
import { Check, Field, TextField } from "../ui/parts";
import { type Props, type Sandbox, apiPath, pageOf } from "./model";

const USUAL_MINUTES = 15;
const seconds = (answers: Answers) => Number(answers("minutes")) * 60;

const Minutes = ({ label }: { label: string }) => (
  <Field label={label} name="minutes" type="number" min={1} defaultValue={USUAL_MINUTES} required />
);

export function askToCreate(team: string, template = "base") {
  ask({
    title: `New sandbox for team ${team}`,
    verb: "Create",
    body: (
      <>
        <TemplateField team={team} template={template} />
        <Minutes label="Timeout, in minutes" />
        <TextField label="Metadata" name="metadata" hint="One key=value on each line." />
        <Check label="Pause it at its timeout, instead of killing it" name="pause" />
        <Check label="Let it reach the internet" name="internet" defaultChecked />
      </>
    ),
    async does(answers) {
      const made = await call<Sandbox>("POST", url("/v2/sandboxes", { team }), {
        templateID: answers("template").trim(),
        timeout: seconds(answers),
        metadata: pairs(answers("metadata")),
        autoPause: Boolean(answers("pause")),
        allow_internet_access: Boolean(answers("internet")),
      });
      navigate(pageOf(made.sandboxID));
    },
  });
}

function TemplateField({ team, template }: { team: string; template: string }) {
  const names = ["/default-templates", "/v2/templates", "/snapshots"].flatMap((path) =>
    (useApi<(Template | Snapshot)[]>(url(path, { team }), false).data ?? []).flatMap(
      (each) => each.names,
    ),
  );
  return (
    <>
      <Field
        label="Template or snapshot"
        name="template"
        list="names"
        defaultValue={template}
        required
      />
      <datalist id="names">
        {names.map((name) => (
          <option key={name} value={name} />
        ))}
      </datalist>
    </>
  );
}

export async function resume(sandbox: Sandbox) {
  await change(() => call("POST", apiPath(sandbox, "/connect"), { timeout: USUAL_MINUTES * 60 }));
  tell("Resumed.");
}

async function pause(sandbox: Sandbox) {
  await change(() => call("POST", apiPath(sandbox, "/pause")));
  tell("Paused.");
}

function askToExtend(sandbox: Sandbox) {
  ask({
    title: "Extend the timeout",
    verb: "Extend",
    body: <Minutes label="Minutes to add" />,
    async does(answers) {
      // Its own client may have set another timeout while the dialog was open.
      const { endAt } = await call<Sandbox>("GET", apiPath(sandbox));
      const timeout = Math.round((Date.parse(endAt!) - now()) / 1000) + seconds(answers);
      await call("POST", apiPath(sandbox, "/timeout"), { timeout });
      const { endAt: granted } = await call<Sandbox>("GET", apiPath(sandbox));
      const isCut = Date.parse(granted!) < now() + (timeout - 30) * 1000;
      return isCut ? "Extended, but only up to the longest timeout allowed." : "Extended.";
    },
  });
}

export function askToSnapshot(sandbox: Sandbox) {
  ask({
    title: "Take a snapshot",
    verb: "Take snapshot",
    body: (
      <>
        <p>It saves the disk and the memory. The sandbox keeps running.</p>
        <Field label="Name" name="name" hint="Optional. New sandboxes can start from this name." />
      </>
    ),
    async does(answers) {
      const name = answers("name").trim() || null;
      const made = await call<Snapshot>("POST", apiPath(sandbox, "/snapshots"), { name });
      return `Saved as ${made.snapshotID}.`;
    },
  });
}

function askToFork(sandbox: Sandbox) {
  ask({
    title: "Fork this sandbox",
    verb: "Fork",
    body: (
      <>
        <p>Each copy starts with this sandbox's files and running processes.</p>
        <Field
          label="Copies"
          name="count"
          type="number"
          min={1}
          max={100}
          defaultValue={1}
          required
        />
        <Minutes label="Their timeout, in minutes" />
      </>
    ),
    async does(answers) {
      const body = { count: Number(answers("count")), timeout: seconds(answers) };
      const results = await call<{ error?: Error }[]>("POST", apiPath(sandbox, "/fork"), body);
      const failures = results.flatMap((each) => each.error?.message ?? []);
      const made = plural(results.length - failures.length, "fork");
      if (failures.length) throw new Error(`made ${made} of ${results.length}: ${failures[0]}`);
      navigate(`${pageOf(sandbox.sandboxID)}/snapshots`);
      return `Made ${made}.`;
    },
  });
}

function askToKill(sandbox: Sandbox) {
  const warning = "Its processes end and its files are deleted. Its snapshots and history stay.";
  askFirst(`Kill ${sandbox.sandboxID}?`, warning, "Kill", async () => {
    await call("DELETE", apiPath(sandbox));
    return "Killed.";
  });
}

const CHANGES = [
  { name: "Resume", Icon: Play, does: resume, states: ["paused"], inList: true },
  { name: "Pause", Icon: Pause, does: pause, states: ["running"], inList: true },
  { name: "Extend", Icon: Timer, does: askToExtend, states: ["running"], inList: true },
  { name: "Snapshot", Icon: Camera, does: askToSnapshot, states: ["running"] },
  { name: "Fork", Icon: GitFork, does: askToFork, states: ["running"] },
  { name: "Kill", Icon: Trash2, does: askToKill, states: ["running", "paused"], inList: true },
];

export function Changes({ sandbox, inList = false }: Props & { inList?: boolean }) {
  const offered = CHANGES.filter(
    (it) => it.states.includes(sandbox.state) && (it.inList || !inList),
  );
  return (
    <>
      {offered.map(({ name, Icon, does }) => (
        <Action
          key={name}
          quiet={inList}
          danger={name === "Kill" && !inList}
          label={inList ? `${name} ${sandbox.sandboxID}` : undefined}
          does={() => does(sandbox)}
        >
          <Icon aria-hidden /> {!inList && name}
        </Action>
      ))}
    </>
  );
}
