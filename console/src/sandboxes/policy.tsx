import { call } from "../api";
import { visible } from "../format";
import { SLOW_MS, useApi } from "../queries";
import { Action, change, tell } from "../ui/actions";
import { type Props, type Sandbox, apiPath, consolePath } from "./model";

export type Policy = {
  allow_internet_access: boolean | null;
  allowOut: string[];
  denyOut: string[];
  dnsServers: string[] | null;
  rules: Record<string, { transform: { headers: Record<string, string> } }[]>;
  egressProxy?: { address: string; keep: true };
};

export type Decision = {
  timestamp: string;
  kind: string;
  allowed: boolean;
  reason: string;
  name: string | null;
  address: string | null;
  port: number | null;
  detail: string;
  count: number;
};

export const EVERYTHING = "0.0.0.0/0";
export const isClosed = (policy: Policy) =>
  policy.allow_internet_access === false || policy.denyOut.includes(EVERYTHING);

export const usePolicy = (sandbox: Sandbox, pace: number | false = SLOW_MS) =>
  useApi<Policy>(consolePath(sandbox, "/policy"), pace);

/** An update replaces the whole policy, so this starts from the one that holds now. */
export async function changePolicy(sandbox: Sandbox, edit: (old: Policy) => Partial<Policy>) {
  const old = await call<Policy>("GET", consolePath(sandbox, "/policy"));
  await call("PUT", apiPath(sandbox, "/network"), { ...old, ...edit(old) });
}

export function explain({ kind, allowed, reason, detail }: Decision): string {
  const words = reason.replaceAll("_", " ");
  // A lookup's detail is its type of record, which differs within a run of them.
  if (kind === "dns") return allowed && reason !== "lookup_failed" ? "" : words;
  return visible(allowed ? detail : [words, detail].filter(Boolean).join(": "));
}

/** Return the entry that would have let this through. A guest chose the name, so it is checked. */
function remedy({ kind, reason, name, address, port }: Decision, policy: Policy): string | null {
  if (!["name_not_allowed", "denied_address"].includes(reason)) return null;
  const isPlainName = /^([\w-]+\.)*[\w-]*[a-z][\w-]*$/.test(name ?? "");
  const nameSuffices = kind === "dns" || port === 80 || port === 443;
  return isPlainName && nameSuffices && isClosed(policy) ? name : address;
}

export function AllowButton(props: Props & { decision: Decision; policy?: Policy }) {
  const { sandbox, decision, policy } = props;
  const entry = policy && remedy(decision, policy);
  if (!entry) return null;
  if (policy.allowOut.includes(entry)) return <small>Allowed now</small>;
  async function allow(added: string) {
    await change(() => changePolicy(sandbox, (old) => ({ allowOut: [...old.allowOut, added] })));
    tell(`${added} is allowed now.`);
  }
  return (
    <Action label={`Allow ${entry}`} does={() => allow(entry)}>
      {entry === decision.name ? "Allow" : `Allow ${entry}`}
    </Action>
  );
}
