import { Pencil, Plus, Trash2 } from "lucide-preact";
import { Link, useLocation } from "wouter-preact";
import { call, segment, url } from "./api";
import { count, moment } from "./format";
import { LIVE_MS, useApi } from "./queries";
import { pageOf } from "./sandboxes/model";
import { useTeam } from "./session";
import { Action } from "./ui/actions";
import { ask, askFirst } from "./ui/dialogs";
import { Loaded } from "./ui/Loaded";
import { CURSOR, Choices, Pager, useParameter } from "./ui/parameters";
import { Ago, Badge, Check, Chips, Empty, Facts, Field, Header, Section } from "./ui/parts";
import { Table } from "./ui/Table";
import { TeamPicker } from "./ui/TeamPicker";

type Webhook = { id: string; name: string; url: string; enabled: boolean; events: string[] };
type Attempt = {
  id: string;
  timestamp: string;
  eventType: string;
  sandboxId: string;
  status: "success" | "failed";
  durationMs: number;
  requestBody: string;
  responseBody: string | null;
  responseHttpStatusCode: number | null;
  errorMessage: string | null;
};
type Deliveries = { data: { attempts: Attempt[] }[]; nextCursor: string | null };

const ROUTE = "/events/webhooks";
const PREFIX = "sandbox.lifecycle.";
const KINDS = ["created", "updated", "paused", "resumed", "checkpointed", "killed"];
const kindOf = (type: string) => type.replace(PREFIX, "");

const State = ({ enabled }: Webhook) => (
  <Badge tone={enabled ? "good" : "plain"}>{enabled ? "On" : "Off"}</Badge>
);

export function Webhooks() {
  const team = useTeam();
  return (
    <>
      <Header title="Webhooks" about="Sandboxes' events, sent to your own services">
        <TeamPicker />
        <Action primary does={() => askToSave(team)}>
          <Plus aria-hidden /> New webhook
        </Action>
      </Header>
      <Loaded from={useApi<Webhook[]>(url(ROUTE, { team }))}>
        {(webhooks) => (
          <Table
            label="Webhooks"
            rows={webhooks}
            keyOf={(it) => it.id}
            empty={
              <Empty title="No webhooks">
                Add one to hear when a sandbox starts, pauses or ends.
              </Empty>
            }
            columns={{
              Name: (it) => <Link href={url(`/webhooks/${it.id}`, { team })}>{it.name}</Link>,
              State: (it) => <State {...it} />,
              URL: (it) => <code>{it.url}</code>,
              Events: (it) => <Chips of={it.events.map(kindOf)} />,
            }}
          />
        )}
      </Loaded>
    </>
  );
}

export function WebhookPage({ id }: { id: string }) {
  const team = useTeam();
  const [, go] = useLocation();
  const [route, list] = [`${ROUTE}/${segment(id)}`, url("/webhooks", { team })];
  const loading = useApi<Webhook>(url(route, { team }));
  const stats = useApi<{ total: number; failed: number }>(url(`${route}/stats`, { team })).data;
  const webhook = loading.data;
  const askToDelete = () =>
    askFirst("Delete this webhook?", "Its deliveries are deleted with it.", "Delete", async () => {
      await call("DELETE", url(route, { team }));
      go(list);
    });
  return (
    <>
      <Header
        title={webhook?.name ?? "Webhook"}
        back={["Webhooks", list]}
        badge={webhook && <State {...webhook} />}
      >
        {webhook && (
          <>
            <Action does={() => askToSave(team, webhook)}>
              <Pencil aria-hidden /> Edit
            </Action>
            <Action danger does={askToDelete}>
              <Trash2 aria-hidden /> Delete
            </Action>
          </>
        )}
      </Header>
      <Loaded from={loading}>
        {(it) => (
          <>
            <Facts
              of={{
                URL: <code>{it.url}</code>,
                Events: <Chips of={it.events.map(kindOf)} />,
                "In the last day":
                  stats && `${count(stats.total)} sent, ${count(stats.failed)} failed`,
              }}
            />
            <DeliveryList route={route} team={team} />
          </>
        )}
      </Loaded>
    </>
  );
}

function DeliveryList({ route, team }: { route: string; team: string }) {
  const [[deliveryStatus], [cursor]] = [useParameter("status"), useParameter(CURSOR)];
  const path = url(`${route}/deliveries`, { team, deliveryStatus, cursor });
  const choices = (
    <Choices
      name="status"
      label="Show"
      value={deliveryStatus}
      of={{ "": "All", failed: "Failed" }}
    />
  );
  return (
    <Section title="Deliveries" tools={choices}>
      <Loaded from={useApi<Deliveries>(path, LIVE_MS)}>
        {({ data, nextCursor }) => (
          <>
            <Table
              label="Deliveries"
              rows={data.flatMap((each) => each.attempts)}
              keyOf={(it) => it.id}
              empty={<Empty title="No deliveries" />}
              columns={{
                Event: (it) => kindOf(it.eventType),
                Sandbox: (it) => (
                  <Link class="id" href={pageOf(it.sandboxId)}>
                    {it.sandboxId}
                  </Link>
                ),
                Outcome: (it) => (
                  <>
                    <Badge tone={it.status === "success" ? "good" : "bad"}>
                      {it.responseHttpStatusCode ?? "No reply"}
                    </Badge>
                    <small>{it.errorMessage}</small>
                  </>
                ),
                Took: (it) => `${count(it.durationMs)} ms`,
                Sent: (it) => <Ago time={it.timestamp} />,
                Actions: (it) => <Action does={() => showAttempt(it)}>Details</Action>,
              }}
            />
            <Pager next={nextCursor} />
          </>
        )}
      </Loaded>
    </Section>
  );
}

function showAttempt({ timestamp, requestBody, responseBody, errorMessage }: Attempt) {
  ask({
    title: `Delivery of ${moment(timestamp)}`,
    body: (
      <>
        <h3>Request</h3>
        <pre class="card preview">{requestBody}</pre>
        <h3>Reply</h3>
        <pre class="card preview">{responseBody || errorMessage || "It had no body."}</pre>
      </>
    ),
  });
}

function askToSave(team: string, old?: Webhook) {
  ask({
    title: old ? "Edit the webhook" : "New webhook",
    verb: "Save",
    body: (
      <>
        <Field label="Name" name="name" defaultValue={old?.name} required />
        <Field label="URL" name="url" type="url" defaultValue={old?.url} required />
        <Field
          label="Signing secret"
          name="secret"
          type="password"
          required={!old}
          hint={
            old
              ? "Leave it empty to keep the present one."
              : "It signs each delivery, in the header e2b-signature."
          }
        />
        <fieldset>
          <legend>Events</legend>
          {KINDS.map((kind) => (
            <Check
              key={kind}
              label={kind}
              name="events"
              value={PREFIX + kind}
              defaultChecked={old?.events.includes(PREFIX + kind) ?? true}
            />
          ))}
        </fieldset>
        <Check label="Send deliveries" name="enabled" defaultChecked={old?.enabled ?? true} />
      </>
    ),
    async does(answers) {
      if (!answers("events")) throw new Error("choose at least one event");
      await call(old ? "PATCH" : "POST", url(old ? `${ROUTE}/${old.id}` : ROUTE, { team }), {
        name: answers("name").trim(),
        url: answers("url"),
        signatureSecret: answers("secret") || undefined,
        events: answers.all("events"),
        enabled: Boolean(answers("enabled")),
      });
    },
  });
}
