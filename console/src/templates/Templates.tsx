import { Plus, Trash2 } from "lucide-preact";
import { Link } from "wouter-preact";
import { call, segment, url } from "../api";
import { MIB, bytes, duration, plural } from "../format";
import { LIVE_MS, SLOW_MS, useApi, usePage } from "../queries";
import { askToCreate } from "../sandboxes/changes";
import { useSession, useTeam } from "../session";
import { Action, Copyable } from "../ui/actions";
import { askFirst } from "../ui/dialogs";
import { Loaded } from "../ui/Loaded";
import { CURSOR, Choices, Pager, useParameter } from "../ui/parameters";
import { Ago, Badge, Chips, Empty, Header, None } from "../ui/parts";
import { Table } from "../ui/Table";
import { TeamPicker } from "../ui/TeamPicker";
import {
  type Build,
  type Snapshot,
  StatusBadge,
  type Template,
  askToDelete,
  isFinished,
  nameOf,
} from "./model";

type Props = { team: string; after: string };
const LISTS = { templates: "Templates", builds: "Builds", snapshots: "Snapshots" };
const EXAMPLE = `from e2b import Template

Template.build(Template().from_base_image().pip_install("pandas"), "analysis")`;

export function Templates() {
  const [[chosen], [after]] = [useParameter("list"), useParameter(CURSOR)];
  const List = chosen === "builds" ? Builds : chosen === "snapshots" ? Snapshots : TemplateList;
  return (
    <>
      <Header title="Templates" about="What sandboxes start from">
        <TeamPicker />
      </Header>
      <div class="toolbar">
        <Choices name="list" label="List" value={chosen || "templates"} of={LISTS} />
      </div>
      <List team={useTeam()} after={after} />
    </>
  );
}

const Start = ({ team, name }: { team: string; name: string }) => (
  <Action quiet label={`New sandbox from ${name}`} does={() => askToCreate(team, name)}>
    <Plus aria-hidden />
  </Action>
);

function TemplateList({ team, after }: Props) {
  const { operator } = useSession();
  const own = usePage<Template>(url("/v2/templates", { team, nextToken: after }), SLOW_MS / 2);
  const shared = useApi<Template[]>(url("/default-templates", { team }));
  const askToWithdraw = (name: string) =>
    askFirst(
      `Withdraw ${name}?`,
      "No team can start a sandbox from this shared copy any more.",
      "Withdraw",
      () => call("DELETE", `/operator/shared-templates/${segment(name)}`),
    );
  const table = (rows: Template[]) => (
    <Table
      label="Templates"
      rows={rows}
      keyOf={(it) => it.templateID}
      empty={<Empty title="No templates" />}
      columns={{
        Name: (it) => <Link href={url(`/templates/${it.templateID}`, { team })}>{nameOf(it)}</Link>,
        Owner: (it) =>
          it.public ? <Badge tone="info">{it.isDefault ? "Built in" : "Shared"}</Badge> : team,
        Status: (it) => <StatusBadge status={it.buildStatus} />,
        Size: (it) =>
          it.cpuCount ? `${plural(it.cpuCount, "vCPU")}, ${bytes(it.memoryMB * MIB)}` : <None />,
        Changed: (it) => <Ago time={it.updatedAt} />,
        Actions: (it) => (
          <>
            {operator && it.public && !it.isDefault && (
              <Action label={`Withdraw ${nameOf(it)}`} does={() => askToWithdraw(nameOf(it))}>
                Withdraw
              </Action>
            )}
            <Start team={team} name={nameOf(it)} />
          </>
        ),
      }}
    />
  );
  return (
    <Loaded from={own}>
      {({ items, next }) => (
        <>
          <Loaded from={shared}>{(common) => table(after ? items : [...items, ...common])}</Loaded>
          <Pager next={next} />
        </>
      )}
    </Loaded>
  );
}

function Builds({ team, after }: Props) {
  type Row = Build & { name: string | null; templateID: string; error: string | null };
  const path = url("/console/builds", { team, nextToken: after });
  return (
    <Loaded from={usePage<Row>(path, LIVE_MS)}>
      {({ items, next }) => (
        <>
          <Table
            label="Builds"
            rows={items}
            keyOf={(it) => it.buildID}
            empty={
              <Empty title="No builds">
                <p>Build a template with the SDK, and follow its log here.</p>
                <Copyable label="the program" text={EXAMPLE} />
              </Empty>
            }
            columns={{
              Build: (it) => <BuildLink team={team} id={it.buildID} />,
              Template: (it) => it.name ?? <span class="muted">{it.templateID}</span>,
              Status: (it) => (
                <>
                  <StatusBadge status={it.status} />
                  <small>{it.error?.slice(0, 200)}</small>
                </>
              ),
              Tags: (it) => <Chips of={it.tags} />,
              Started: (it) => <Ago time={it.createdAt} />,
              Took: (it) =>
                isFinished(it.status) ? (
                  duration(Date.parse(it.updatedAt) - Date.parse(it.createdAt))
                ) : (
                  <None />
                ),
            }}
          />
          <Pager next={next} />
        </>
      )}
    </Loaded>
  );
}

export const BuildLink = ({ team, id }: { team: string; id: string }) => (
  <Link class="id" href={url(`/builds/${id}`, { team })}>
    {id.slice(0, 8)}
  </Link>
);

function Snapshots({ team, after }: Props) {
  return (
    <Loaded from={usePage<Snapshot>(url("/snapshots", { team, nextToken: after }))}>
      {({ items, next }) => (
        <>
          <Table
            label="Snapshots"
            rows={items.map((each) => each.snapshotID)}
            keyOf={(name) => name}
            empty={<Empty title="No snapshots">Take one on a running sandbox's page.</Empty>}
            columns={{
              Snapshot: (name) => <code>{name}</code>,
              Actions: (name) => (
                <>
                  <Start team={team} name={name} />
                  <Action quiet label={`Delete ${name}`} does={() => askToDelete(team, name)}>
                    <Trash2 aria-hidden />
                  </Action>
                </>
              ),
            }}
          />
          <Pager next={next} />
        </>
      )}
    </Loaded>
  );
}
