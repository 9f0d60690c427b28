import { Pencil, Plus, Trash2 } from "lucide-preact";
import { count, lines, visible } from "../format";
import { LIVE_MS, useApi } from "../queries";
import { Action } from "../ui/actions";
import { ask, askFirst } from "../ui/dialogs";
import { Loaded } from "../ui/Loaded";
import { Ago, Check, Chips, Empty, Facts, Field, Section, TextField } from "../ui/parts";
import { Table } from "../ui/Table";
import { type Props, type Sandbox, consolePath } from "./model";
import {
  AllowButton,
  type Decision,
  EVERYTHING,
  type Policy,
  changePolicy,
  explain,
  isClosed,
  usePolicy,
} from "./policy";

const entries = (text: string) => lines(text.replace(/[,\s]+/g, "\n"));
const denied = (policy: Policy) => policy.denyOut.filter((each) => each !== EVERYTHING);

export function Network({ sandbox }: Props) {
  return sandbox.state === "ended" ? (
    <Refusals sandbox={sandbox} />
  ) : (
    <LiveNetwork sandbox={sandbox} />
  );
}

function LiveNetwork({ sandbox }: Props) {
  const loading = usePolicy(sandbox);
  const canChange = sandbox.state === "running";
  return (
    <Loaded from={loading}>
      {(policy) => (
        <>
          <Section
            title="Policy"
            tools={
              canChange ? (
                <Action does={() => askToEdit(sandbox, policy)}>
                  <Pencil aria-hidden /> Edit policy
                </Action>
              ) : (
                <small>Resume the sandbox to change its policy.</small>
              )
            }
          >
            <Facts
              of={{
                Internet: isClosed(policy) ? "Only what is allowed" : "All but what is denied",
                Allowed: <Chips of={policy.allowOut} />,
                Denied: <Chips of={denied(policy)} />,
                "DNS servers": policy.dnsServers ? <Chips of={policy.dnsServers} /> : "The host's",
                ...(policy.egressProxy && { "SOCKS5 proxy": policy.egressProxy.address }),
              }}
            />
          </Section>
          <Refusals sandbox={sandbox} policy={canChange ? policy : undefined} />
          <Rules sandbox={sandbox} policy={policy} />
        </>
      )}
    </Loaded>
  );
}

function Refusals({ sandbox, policy }: Props & { policy?: Policy }) {
  const path = consolePath(sandbox, "/refusals");
  const loading = useApi<Decision[]>(path, policy ? LIVE_MS : undefined);
  return (
    <Section title="Refused">
      <Loaded from={loading}>
        {(rows) => (
          <Table
            label="Refused"
            rows={rows}
            keyOf={(it) => it.name ?? it.address!}
            empty={<Empty title="Nothing has been refused" />}
            columns={{
              Destination: (it) => <code>{visible(it.name ?? it.address!)}</code>,
              Reason: explain,
              Times: (it) => count(it.count),
              Last: (it) => <Ago time={it.timestamp} />,
              Actions: (it) => <AllowButton sandbox={sandbox} decision={it} policy={policy} />,
            }}
          />
        )}
      </Loaded>
    </Section>
  );
}

const headersOf = (policy: Policy, host: string) =>
  policy.rules[host]?.[0]?.transform.headers ?? {};

function Rules({ sandbox, policy }: Props & { policy: Policy }) {
  const canChange = sandbox.state === "running";
  const askToRemove = (host: string) =>
    askFirst(
      `Remove the headers for ${host}?`,
      "Its requests will go without them.",
      "Remove",
      () =>
        changePolicy(sandbox, ({ rules }) => ({
          rules: Object.fromEntries(Object.entries(rules).filter(([name]) => name !== host)),
        })),
    );
  return (
    <Section
      title="Injected headers"
      tools={
        canChange && (
          <Action does={() => askForHeader(sandbox)}>
            <Plus aria-hidden /> Add header
          </Action>
        )
      }
    >
      <Table
        label="Injected headers"
        rows={Object.keys(policy.rules)}
        keyOf={(host) => host}
        empty={
          <Empty title="No headers are injected">
            The gateway can add a secret to requests, so that the sandbox never sees it.
          </Empty>
        }
        columns={{
          Host: (host) => <code>{host}</code>,
          Headers: (host) => <Chips of={Object.keys(headersOf(policy, host))} />,
          Actions:
            canChange &&
            ((host) => (
              <Action quiet label={`Remove the headers for ${host}`} does={() => askToRemove(host)}>
                <Trash2 aria-hidden />
              </Action>
            )),
        }}
      />
    </Section>
  );
}

function askToEdit(sandbox: Sandbox, policy: Policy) {
  ask({
    title: "Edit the network policy",
    verb: "Save",
    body: (
      <>
        <Check
          label="Refuse all that is not allowed below"
          name="closed"
          defaultChecked={isClosed(policy)}
        />
        <TextField
          label="Allowed"
          name="allow"
          rows={5}
          defaultValue={policy.allowOut.join("\n")}
          hint="Names, *.names, addresses and CIDR blocks, one on each line. Names need the box above."
        />
        <TextField
          label="Denied"
          name="deny"
          defaultValue={denied(policy).join("\n")}
          hint="Addresses and CIDR blocks. Saving cuts the connections that are no longer allowed."
        />
        <Field
          label="DNS servers"
          name="dns"
          defaultValue={policy.dnsServers?.join(", ")}
          placeholder={policy.dnsServers?.length === 0 ? "None" : "The host's"}
        />
      </>
    ),
    async does(answers) {
      const [closed, servers] = [Boolean(answers("closed")), entries(answers("dns"))];
      await changePolicy(sandbox, (old) => ({
        allow_internet_access: closed ? old.allow_internet_access : null,
        allowOut: entries(answers("allow")),
        denyOut: [...new Set([...entries(answers("deny")), ...(closed ? [EVERYTHING] : [])])],
        // An empty list turns DNS off, and an empty field must not turn it on again.
        dnsServers: servers.length || old.dnsServers?.length === 0 ? servers : null,
      }));
      return "The new policy is in force.";
    },
  });
}

function askForHeader(sandbox: Sandbox) {
  ask({
    title: "Inject a header",
    verb: "Add",
    body: (
      <>
        <Field label="Host" name="host" required hint="This does not by itself allow the host." />
        <Field label="Header" name="header" defaultValue="Authorization" required />
        <Field label="Value" name="value" placeholder="Bearer ${e2b.secrets.name}" required />
      </>
    ),
    does(answers) {
      const host = answers("host").trim().toLowerCase();
      return changePolicy(sandbox, (old) => {
        const headers = { ...headersOf(old, host), [answers("header").trim()]: answers("value") };
        return { rules: { ...old.rules, [host]: [{ transform: { headers } }] } };
      });
    },
  });
}
