import { url } from "./api";
import { count, sentence, visible } from "./format";
import { SLOW_MS, useApi } from "./queries";
import { useSession, useTeamFilter } from "./session";
import { Loaded } from "./ui/Loaded";
import { Choices, useParameter } from "./ui/parameters";
import { Ago, Badge, Empty, Header, None } from "./ui/parts";
import { Table } from "./ui/Table";
import { TeamPicker } from "./ui/TeamPicker";

type FailedCreate = { time: string; team: string; key_id: string; source: string; reason: string };
type Gap = { team: string; kind: string; what: string; client: string; count: number };

const LISTS = { creates: "Failed creates", gaps: "Gaps" };
const MOST_GAPS = 500;

export function Problems() {
  const [chosen] = useParameter("list");
  return (
    <>
      <Header title="Problems" about="What clients asked for and did not get">
        <TeamPicker all />
      </Header>
      <div class="toolbar">
        <Choices name="list" label="List" value={chosen || "creates"} of={LISTS} />
      </div>
      {chosen === "gaps" ? <Gaps /> : <FailedCreates />}
    </>
  );
}

function FailedCreates() {
  const { operator } = useSession();
  const path = url("/console/failed-creates", { team: useTeamFilter() });
  return (
    <Loaded from={useApi<FailedCreate[]>(path, SLOW_MS / 2)}>
      {(rows) => (
        <Table
          label="Failed creates"
          rows={rows}
          keyOf={(it) => it.time + it.team}
          empty={
            <Empty title="No create has failed">Each team's last 100 are kept for a week.</Empty>
          }
          columns={{
            When: (it) => <Ago time={it.time} />,
            Team: operator && ((it) => it.team),
            Key: (it) => <code class="nowrap">{it.key_id}</code>,
            From: (it) => (it.source ? <code>{visible(it.source)}</code> : <None />),
            Reason: (it) => visible(sentence(it.reason)),
          }}
        />
      )}
    </Loaded>
  );
}

function Gaps() {
  const { operator } = useSession();
  return (
    <Loaded from={useApi<Gap[]>(url("/console/gaps", { team: useTeamFilter() }))}>
      {(gaps) => (
        <>
          <Table
            label="Gaps"
            rows={gaps.toSorted((a, b) => b.count - a.count).slice(0, MOST_GAPS)}
            keyOf={(it) => JSON.stringify([it.team, it.kind, it.what, it.client])}
            empty={
              <Empty title="No client has met a gap">
                A gap is a route, field, feature or template that a client wanted and this server
                lacks.
              </Empty>
            }
            columns={{
              What: (it) => <code>{visible(it.what)}</code>,
              Kind: (it) => <Badge tone="warn">{it.kind}</Badge>,
              Team: operator && ((it) => it.team),
              Client: (it) => visible(it.client),
              Times: (it) => count(it.count),
            }}
          />
          {gaps.length > MOST_GAPS && (
            <p class="muted">
              These are the {MOST_GAPS} most common of {count(gaps.length)}.
            </p>
          )}
        </>
      )}
    </Loaded>
  );
}
