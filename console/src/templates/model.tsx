import { call, segment, url } from "../api";
import { askFirst } from "../ui/dialogs";
import { Badge, type Tone } from "../ui/parts";

export type Status = keyof typeof STATUSES;
export type Snapshot = { snapshotID: string; names: string[] };
export type Template = {
  templateID: string;
  names: string[];
  aliases: string[];
  public: boolean;
  isDefault: boolean;
  buildStatus: Status;
  cpuCount: number;
  memoryMB: number;
  updatedAt: string;
  spawnCount: number;
};
export type Build = {
  buildID: string;
  status: Status;
  tags: string[];
  createdAt: string;
  updatedAt: string;
};

const STATUSES = {
  waiting: ["plain", "Waiting"],
  building: ["warn", "Building"],
  ready: ["good", "Ready"],
  error: ["bad", "Failed"],
} satisfies Record<string, [Tone, string]>;

export const isFinished = (status: Status) => status === "ready" || status === "error";
export const nameOf = (template: Template) => template.aliases[0] ?? template.templateID;

export function StatusBadge({ status }: { status: Status }) {
  return <Badge tone={STATUSES[status][0]}>{STATUSES[status][1]}</Badge>;
}

export function askToDelete(team: string, name: string, then = () => {}) {
  const warning = "No new sandbox can start from it. Those that exist are not affected.";
  askFirst(`Delete ${name}?`, warning, "Delete", async () => {
    await call("DELETE", url(`/templates/${segment(name)}`, { team }));
    then();
    return "Deleted.";
  });
}
