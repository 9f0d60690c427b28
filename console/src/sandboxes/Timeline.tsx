import { CircleDot, Globe, Terminal, TriangleAlert } from "lucide-preact";
import { type ComponentChildren, Fragment } from "preact";
import { Link } from "wouter-preact";
import { clock, day, duration, moment, visible } from "../format";
import { LIVE_MS, SLOW_MS, usePage } from "../queries";
import { useSession } from "../session";
import { Loaded } from "../ui/Loaded";
import { CURSOR, Choices, Pager, useParameter } from "../ui/parameters";
import { Badge, Empty } from "../ui/parts";
import { type Props, REASONS, type Sandbox, consolePath, pageOf } from "./model";
import { AllowButton, type Decision, explain, usePolicy } from "./policy";

type Lifecycle = { event: string; reason: string; by: string | null; detail: string | null };
type Process = {
  pid: number;
  terminal: boolean;
  user: string;
  command: string | null;
  startedAt: string;
  endedAt: string | null;
  exitCode: number | null;
  signal: number | null;
  timedOut: boolean;
  outOfMemory: boolean;
};
type Entry = { id: string; timestamp: string; problem: boolean } & (
  | ({ type: "lifecycle" } & Lifecycle)
  | ({ type: "process" } & Process)
  | ({ type: "network" } & Decision)
  | { type: "warning"; message: string }
);

const SHOWN = {
  all: "All",
  problems: "Problems",
  lifecycle: "Lifecycle",
  process: "Processes",
  network: "Network",
};
const ICONS = { lifecycle: CircleDot, process: Terminal, network: Globe, warning: TriangleAlert };
const EVENTS: Record<string, string> = {
  created: "Created",
  updated: "Changed",
  paused: "Paused",
  resumed: "Resumed",
  checkpointed: "Saved",
  killed: "Ended",
};

export function Timeline({ sandbox }: Props) {
  const { historyDays, historyCommands } = useSession();
  const [[chosen], [after]] = [useParameter("show"), useParameter(CURSOR)];
  const show = chosen || "all";
  const path = consolePath(sandbox, "/timeline", { show, nextToken: after });
  const loading = usePage<Entry>(path, sandbox.state === "ended" || after ? SLOW_MS : LIVE_MS);
  return (
    <Fragment>
      <div class="toolbar">
        <Choices name="show" label="Show" value={show} of={SHOWN} />
        <small>
          {!historyDays
            ? "This server keeps no history, so only the latest connections and warnings are here."
            : !historyCommands && "The text of commands is kept only with --history-commands."}
        </small>
      </div>
      <Loaded from={loading}>
        {({ items, next }) => (
          <>
            {!items.length && (
              <Empty title={show === "problems" ? "No problems" : "Nothing here"} />
            )}
            <ol class="timeline card" aria-label="Timeline" hidden={!items.length}>
              {items.map((entry, place) => {
                const Icon = ICONS[entry.type];
                const date = day(entry.timestamp);
                const isNewDay = !place || date !== day(items[place - 1]!.timestamp);
                return (
                  <Fragment key={entry.id}>
                    {isNewDay && <li class="day">{date}</li>}
                    <li class={entry.problem ? "problem" : ""}>
                      <time dateTime={entry.timestamp}>{clock(entry.timestamp)}</time>
                      <Icon aria-hidden />
                      {describe(entry, sandbox)}
                    </li>
                  </Fragment>
                );
              })}
            </ol>
            <Pager next={next} />
          </>
        )}
      </Loaded>
    </Fragment>
  );
}

const Line = (props: { text: ComponentChildren; note?: string; children?: ComponentChildren }) => (
  <>
    <div class="what">
      {props.text} <span class="muted">{props.note}</span>
    </div>
    <div class="row">{props.children}</div>
  </>
);

function describe(entry: Entry, sandbox: Sandbox) {
  switch (entry.type) {
    case "lifecycle":
      return <LifecycleLine {...entry} />;
    case "process":
      return <ProcessLine process={entry} sandbox={sandbox} />;
    case "network":
      return <NetworkLine decision={entry} sandbox={sandbox} />;
    case "warning":
      return <Line text={<bdi class="verbatim">{entry.message}</bdi>} />;
  }
}

function LifecycleLine({ event, reason, by, detail }: Lifecycle) {
  const name = <strong>{EVENTS[event] ?? event}</strong>;
  const asker = by === "operator" ? "by the operator" : by && `by the key ${by}`;
  const why = asker || (reason !== "request" && `because ${REASONS[reason]?.[1] ?? reason}`) || "";
  const parent = detail?.match(/^a fork of (\w+)$/)?.[1];
  if (parent) {
    const link = <Link href={pageOf(parent)}>{parent}</Link>;
    return (
      <Line
        text={
          <>
            {name} as a fork of {link}
          </>
        }
        note={why}
      />
    );
  }
  const what = detail?.replace(/(?<=^a timeout at ).*/, moment);
  const joint = what?.startsWith("for ") ? " " : ": ";
  return (
    <Line
      text={
        <>
          {name}
          {what && joint + what}
        </>
      }
      note={why}
    />
  );
}

function ProcessLine({ process, sandbox }: Props & { process: Process }) {
  const { pid, user, command, startedAt, endedAt, exitCode, signal } = process;
  const ms = Date.parse(endedAt ?? "") - Date.parse(startedAt);
  const took = endedAt && `, ${ms < 1000 ? `${Math.max(0, ms)} ms` : duration(ms)}`;
  const outcome = () => {
    if (process.outOfMemory) return <Badge tone="bad">Out of memory</Badge>;
    if (process.timedOut) return <Badge tone="bad">Timed out</Badge>;
    if (process.terminal && endedAt) return <Badge tone="plain">Closed</Badge>;
    if (signal) return <Badge tone="bad">Signal {signal}</Badge>;
    if (endedAt) return <Badge tone={exitCode ? "bad" : "plain"}>Exit {exitCode}</Badge>;
    return sandbox.state === "ended" ? (
      <Badge tone="plain">No exit seen</Badge>
    ) : (
      <Badge tone="info">Not ended</Badge>
    );
  };
  return command ? (
    <Line
      text={<code class="verbatim">{unwrapped(command)}</code>}
      note={`pid ${pid}, ${user}${took ?? ""}`}
    >
      {outcome()}
    </Line>
  ) : (
    <Line
      text={`${process.terminal ? "Terminal" : "Process"} ${pid}`}
      note={`${user}${took ?? ""}`}
    >
      {outcome()}
    </Line>
  );
}

/** The SDK runs each command in a login shell. This returns the command as it was written. */
function unwrapped(command: string): string {
  const script = command.match(/^\/bin\/bash -l -c (?:([\w@%+=:,./-]+)|'((?:[^']|'"'"')*)'?)$/);
  return (script?.[1] ?? script?.[2]?.replaceAll(`'"'"'`, "'") ?? command).replace(
    /[^\n\t]+/g,
    visible,
  );
}

function NetworkLine({ decision, sandbox }: Props & { decision: Decision }) {
  const { kind, allowed, name, address, port, count } = decision;
  const verb = { dns: "Lookup of", connection: "Connection to", request: "Request to" }[kind];
  const target = visible(name ?? address ?? "") + (port ? `:${port}` : "");
  return (
    <Line
      text={
        verb ? (
          <>
            {verb} <code>{target}</code>
          </>
        ) : (
          "Some records were dropped"
        )
      }
      note={[explain(decision), count > 1 && `${count} times`].filter(Boolean).join(", ")}
    >
      {!allowed && sandbox.state === "running" && (
        <Allowing sandbox={sandbox} decision={decision} />
      )}
      {verb && <Badge tone={allowed ? "good" : "bad"}>{allowed ? "Allowed" : "Refused"}</Badge>}
    </Line>
  );
}

function Allowing(props: Props & { decision: Decision }) {
  return <AllowButton {...props} policy={usePolicy(props.sandbox, false).data} />;
}
