import { url } from "../api";
import { Badge, type Tone } from "../ui/parts";

export type Sample = {
  timestampUnix: number;
  cpuUsedPct: number;
  memUsed: number;
  memTotal: number;
  diskUsed: number;
  diskTotal: number;
};

export type Sandbox = {
  sandboxID: string;
  team: string;
  state: "running" | "paused" | "ended";
  templateID: string;
  alias?: string;
  metadata: Record<string, string>;
  cpuCount: number;
  memoryMB: number;
  diskSizeMB: number;
  createdAt?: string | null;
  createdBy?: string | null;
  startedAt?: string;
  /** When a running sandbox times out, or when a paused one was paused. */
  endAt?: string;
  expiresAt?: string | null;
  endedAt?: string;
  endReason?: string;
  endDetail?: string | null;
  endedBy?: string | null;
  stalled?: string;
  damaged?: boolean;
  lifecycle?: { onTimeout: "kill" | "pause"; autoResume: boolean };
  use?: Sample;
};

export type Props = { sandbox: Sandbox };

/** A short label and a clause, for each reason that the server gives for a change. */
export const REASONS: Record<string, [string, string]> = {
  request: ["Killed", "a client asked for it"],
  admin: ["Killed", "the operator asked for it"],
  timeout: ["Timed out", "its timeout passed"],
  retention: ["Expired", "it was paused for longer than its retention"],
  lost: ["Lost", "its VM was lost"],
  abandoned: ["Abandoned", "the client that asked for it had left"],
  traffic: ["", "a request arrived for it"],
  server_stop: ["", "the server stopped"],
  server_start: ["", "the server started"],
  damage: ["", "the host lost a write to its disk"],
  drain: ["", "its node was drained"],
};

export const pageOf = (id: string) => `/sandboxes/${id}`;
export const metadataOf = ({ metadata }: Sandbox) =>
  Object.entries(metadata).map((pair) => pair.join("="));

type Query = Parameters<typeof url>[1];
const below =
  (prefix: string) =>
  ({ sandboxID, team }: Sandbox, route = "", query: Query = {}) =>
    url(`${prefix}/${sandboxID}${route}`, { team, ...query });

export const apiPath = below("/sandboxes");
export const consolePath = below("/console/sandboxes");
export const guestPath = below("/guests");

export function StateBadge({ sandbox }: Props) {
  const [tone, text] = stateOf(sandbox);
  return <Badge tone={tone}>{text}</Badge>;
}

function stateOf({ state, damaged, stalled, endReason = "" }: Sandbox): [Tone, string] {
  if (state === "ended") {
    return [endReason === "lost" ? "bad" : "plain", REASONS[endReason]?.[0] || "Ended"];
  }
  if (damaged) return ["bad", "Damaged"];
  if (stalled) return ["warn", "Stalled"];
  return state === "paused" ? ["info", "Paused"] : ["good", "Running"];
}
