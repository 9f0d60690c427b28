import { Play } from "lucide-preact";
import type { FunctionComponent } from "preact";
import { useRef } from "preact/hooks";
import { Link } from "wouter-preact";
import { segment, url } from "../api";
import { MIB, bytes, duration, moment, plural, sentence } from "../format";
import { LIVE_MS, useApi } from "../queries";
import { useSession } from "../session";
import { Action } from "../ui/actions";
import { Loaded } from "../ui/Loaded";
import { Ago, Chips, Countdown, Empty, Facts, Header, Notice } from "../ui/parts";
import { Changes, resume } from "./changes";
import { Family } from "./Family";
import { Files } from "./Files";
import { Graphs } from "./Graphs";
import { type Props, REASONS, type Sandbox, StateBadge, metadataOf, pageOf } from "./model";
import { Network } from "./Network";
import { Ports } from "./Ports";
import { Terminal } from "./Terminal";
import { Timeline } from "./Timeline";

type Tab = { path: string; name: string; View?: FunctionComponent<Props>; needsGuest?: boolean };
const TABS: Tab[] = [
  { path: "", name: "Timeline", View: Timeline },
  { path: "graphs", name: "Graphs", View: Graphs },
  { path: "terminal", name: "Terminal", needsGuest: true },
  { path: "files", name: "Files", View: Files, needsGuest: true },
  { path: "ports", name: "Ports", View: Ports, needsGuest: true },
  { path: "network", name: "Network", View: Network },
  { path: "snapshots", name: "Snapshots and forks", View: Family },
];

export function SandboxPage({ id, tab }: { id: string; tab: string }) {
  const loading = useApi<Sandbox>(
    url(`/console/sandboxes/${segment(id)}`),
    (it) => it.state !== "ended" && LIVE_MS,
  );
  const sandbox = loading.data;
  return (
    <>
      <Header
        title={id}
        back={["Sandboxes", "/sandboxes"]}
        badge={sandbox && <StateBadge sandbox={sandbox} />}
      >
        {sandbox && <Changes sandbox={sandbox} />}
      </Header>
      <Loaded from={loading}>
        {(it) => (
          <>
            <Trouble sandbox={it} />
            <Summary sandbox={it} />
            <Tabs sandbox={it} tab={tab} />
          </>
        )}
      </Loaded>
    </>
  );
}

function Tabs({ sandbox, tab }: Props & { tab: string }) {
  const current = TABS.find((each) => each.path === tab);
  const isOutOfReach = current?.needsGuest && sandbox.state !== "running";
  // Once opened, the terminal stays while other tabs are shown, since closing it ends its shell.
  const hasTerminal = useRef(false);
  hasTerminal.current ||= tab === "terminal" && sandbox.state === "running";
  return (
    <>
      <nav class="tabs" aria-label="This sandbox">
        {TABS.map(({ path, name }) => (
          <Link
            key={path}
            href={pageOf(sandbox.sandboxID) + (path && `/${path}`)}
            aria-current={path === tab ? "page" : undefined}
          >
            {name}
          </Link>
        ))}
      </nav>
      {!current && <Empty title="A sandbox has no such tab" />}
      {isOutOfReach ? (
        <NotRunning sandbox={sandbox} />
      ) : (
        current?.View && <current.View sandbox={sandbox} />
      )}
      {hasTerminal.current && (
        <Terminal sandbox={sandbox} isShown={tab === "terminal" && !isOutOfReach} />
      )}
    </>
  );
}

function NotRunning({ sandbox }: Props) {
  if (sandbox.state === "ended") {
    return <Empty title="This sandbox has ended">Its timeline, graphs and snapshots remain.</Empty>;
  }
  return (
    <Empty title="This sandbox is paused">
      <p>Looking at it does not resume it.</p>
      <Action primary does={() => resume(sandbox)}>
        <Play aria-hidden /> Resume it
      </Action>
    </Empty>
  );
}

function Trouble({ sandbox }: Props) {
  const { state, endReason = "", endDetail, endedBy, endedAt, stalled, damaged } = sandbox;
  if (state === "ended") {
    return (
      <Notice tone={endReason === "lost" ? "bad" : "plain"}>
        <strong>It ended because {REASONS[endReason]?.[1] ?? endReason}.</strong> That was on{" "}
        {moment(endedAt!)}
        {endedBy && endedBy !== "operator" && `, with the key ${endedBy}`}.{" "}
        {endDetail && sentence(endDetail)}
      </Notice>
    );
  }
  if (damaged) {
    return (
      <Notice tone="bad">The host lost a write to its disk. Its files can still be read.</Notice>
    );
  }
  return stalled ? <Notice tone="warn">It is frozen until there is room: {stalled}</Notice> : null;
}

function Summary({ sandbox: it }: Props) {
  const { operator } = useSession();
  const lifeMs = Date.parse(it.endedAt ?? "") - Date.parse(it.createdAt ?? "");
  const metadata = metadataOf(it);
  return (
    <Facts
      of={{
        Template: it.alias ?? it.templateID,
        Team: operator && it.team,
        Size: `${plural(it.cpuCount, "vCPU")}, ${bytes(it.memoryMB * MIB)}`,
        Created: it.createdAt && (
          <>
            <Ago time={it.createdAt} />
            {it.createdBy && <span class="muted"> by {it.createdBy}</span>}
          </>
        ),
        [it.lifecycle?.onTimeout === "pause" ? "Pauses in" : "Is killed in"]: it.state ===
          "running" &&
          it.endAt && <Countdown to={it.endAt} />,
        Paused: it.state === "paused" && <Ago time={it.endAt} />,
        "Is deleted in": it.expiresAt && <Countdown to={it.expiresAt} />,
        Resumes: it.lifecycle?.autoResume && "on a request",
        Lived: lifeMs >= 0 && duration(lifeMs),
        Metadata: metadata.length > 0 && <Chips of={metadata} />,
      }}
    />
  );
}
