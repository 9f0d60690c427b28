import { Trash2 } from "lucide-preact";
import { Failure, call, request } from "../api";
import { MIB, bytes, count, duration, plural } from "../format";
import { LIVE_MS, useApi, useLoaded } from "../queries";
import { Action, change } from "../ui/actions";
import { askFirst } from "../ui/dialogs";
import { Loaded } from "../ui/Loaded";
import { Badge, Empty, Facts, Header, Meter, None, Section, type Tone } from "../ui/parts";
import { Table } from "../ui/Table";
import { useTeams } from "./Teams";

type Node = {
  id: string;
  name: string;
  address: string;
  state: string;
  sandboxes: number;
  load: number;
  free_memory_mib: number;
  free_disk_mib: number;
  pending_uploads: number;
  silent_s: number;
};

const ROUTE = "/operator/nodes";
const TONES: Record<string, Tone> = {
  open: "good",
  cordoned: "info",
  drained: "plain",
  silent: "bad",
  gone: "bad",
};
const isLost = (node: Node) => ["silent", "gone"].includes(node.state);

/** Return null if the server is one machine. */
async function loadNodes(signal: AbortSignal): Promise<Node[] | null> {
  try {
    return await (await request(ROUTE, { signal })).json();
  } catch (error) {
    if (error instanceof Failure && error.status === 404) return null;
    throw error;
  }
}

export function Nodes() {
  const loading = useLoaded(ROUTE, loadNodes, (nodes) => nodes !== null && LIVE_MS);
  return (
    <>
      <Header
        title="Nodes"
        about="The machines that run sandboxes, and the room that they have left"
      />
      <Loaded from={loading}>
        {(nodes) => (nodes ? <NodeList nodes={nodes} /> : <OneMachine />)}
      </Loaded>
    </>
  );
}

function NodeList({ nodes }: { nodes: Node[] }) {
  const ifHeard = (cell: (node: Node) => preact.ComponentChildren) => (node: Node) =>
    isLost(node) ? <None /> : cell(node);
  return (
    <Table
      label="Nodes"
      rows={nodes}
      keyOf={(it) => it.id}
      empty={
        <Empty title="No node has joined">
          Run <code>e2b-compat node</code> on a machine.
        </Empty>
      }
      columns={{
        Node: (it) => (
          <>
            <strong>{it.name}</strong>
            <small>{it.address}</small>
          </>
        ),
        State: (it) => (
          <>
            <Badge tone={TONES[it.state] ?? "warn"}>{it.state}</Badge>
            {isLost(it) && <small>silent for {duration(it.silent_s * 1000)}</small>}
            {it.pending_uploads > 0 && <small>{plural(it.pending_uploads, "upload")} to go</small>}
          </>
        ),
        Sandboxes: (it) => count(it.sandboxes),
        Load: ifHeard((it) => <Meter part={it.load}>{Math.round(it.load * 100)}%</Meter>),
        "Free memory": ifHeard((it) => bytes(it.free_memory_mib * MIB)),
        "Free disk": ifHeard((it) => bytes(it.free_disk_mib * MIB)),
        Actions: (it) => <NodeActions node={it} />,
      }}
    />
  );
}

function NodeActions({ node }: { node: Node }) {
  const wish = (wish: string) => () => call("PATCH", `${ROUTE}/${node.id}`, { wish });
  if (isLost(node)) {
    const remove = () => call("DELETE", `${ROUTE}/${node.id}`);
    const warning = "The sandboxes that run on it are lost.";
    return (
      <Action danger does={() => askFirst(`Give up ${node.name}?`, warning, "Remove", remove)}>
        <Trash2 aria-hidden /> Remove
      </Action>
    );
  }
  const warning =
    "It gets no new sandboxes. Those that it runs move to other nodes, which cuts their open connections.";
  return (
    <>
      {node.state === "open" ? (
        <Action does={() => change(wish("cordoned"))}>Cordon</Action>
      ) : (
        <Action does={() => change(wish("open"))}>Open</Action>
      )}
      {["open", "cordoned"].includes(node.state) && (
        <Action does={() => askFirst(`Drain ${node.name}?`, warning, "Drain", wish("draining"))}>
          Drain
        </Action>
      )}
    </>
  );
}

function OneMachine() {
  const teams = useTeams();
  const total = (field: "running" | "vcpus" | "memory_mib") =>
    teams.data!.reduce((sum, team) => sum + team[field], 0);
  const disk = useApi<{ free_mib: number }>("/operator/disk").data;
  return (
    <Section title="This machine">
      <Loaded from={teams}>
        {() => (
          <Facts
            of={{
              "Running sandboxes": count(total("running")),
              "vCPUs given out": count(total("vcpus")),
              "Memory given out": bytes(total("memory_mib") * MIB),
              "Free disk": disk && bytes(disk.free_mib * MIB),
            }}
          />
        )}
      </Loaded>
      <p class="muted">
        This server is one machine, so it has no nodes to drain. <code>docs/cluster.md</code> says
        how to add more.
      </p>
    </Section>
  );
}
