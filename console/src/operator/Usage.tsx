import { Download } from "lucide-preact";
import { url } from "../api";
import { now } from "../format";
import { SLOW_MS, useApi } from "../queries";
import { useTeamFilter } from "../session";
import { Chart } from "../ui/Chart";
import { Loaded } from "../ui/Loaded";
import { Choices, useParameter } from "../ui/parameters";
import { Empty, Header, Section } from "../ui/parts";
import { Table } from "../ui/Table";
import { TeamPicker } from "../ui/TeamPicker";

const MEASURES = {
  sandbox_hours: "Sandbox hours",
  vcpu_hours: "vCPU hours",
  memory_gib_hours: "GiB hours",
};
type Measure = keyof typeof MEASURES;
type Row = Record<Measure, number> & { period: string; team: string };

const RANGES = { hour: "48 hours", day: "30 days", month: "12 months" };
const hours = (value: number) =>
  value.toLocaleString(
    "en",
    value < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 1 },
  );

/** Return the start of each period in the range, in milliseconds. */
function periods(by: string): number[] {
  const today = new Date(now());
  const [year, month, day, hour] = [
    today.getUTCFullYear(),
    today.getUTCMonth(),
    today.getUTCDate(),
    today.getUTCHours(),
  ];
  const last = (length: number, start: (back: number) => number) =>
    Array.from({ length }, (_, place) => start(length - 1 - place));
  if (by === "hour") return last(48, (back) => Date.UTC(year, month, day, hour - back));
  if (by === "month") return last(12, (back) => Date.UTC(year, month - back));
  return last(30, (back) => Date.UTC(year, month, day - back));
}

export function Usage() {
  const team = useTeamFilter();
  const [[range], [chosen]] = [useParameter("by"), useParameter("measure")];
  const by = Object.hasOwn(RANGES, range) ? range : "day";
  const measure = Object.hasOwn(MEASURES, chosen) ? (chosen as Measure) : "sandbox_hours";
  const starts = periods(by);
  const query = { by, since: new Date(starts[0]!).toISOString() };
  const sum = (rows: Row[], of: Measure) => rows.reduce((total, row) => total + row[of], 0);
  return (
    <>
      <Header title="Usage" about="What sandboxes were given while they ran. Periods are in UTC.">
        <TeamPicker all />
        <a class="button" href={url("/api/console/usage.csv", { team, ...query })} download>
          <Download aria-hidden /> Download CSV
        </a>
      </Header>
      <div class="toolbar">
        <Choices name="measure" label="Measure" value={measure} of={MEASURES} />
        <Choices name="by" label="Range" value={by} of={RANGES} />
      </div>
      <Loaded from={useApi<Row[]>(url("/operator/usage", query), 3 * SLOW_MS)}>
        {(all) => {
          const rows = all.filter((it) => !team || it.team === team);
          if (!rows.length) return <Empty title="Nothing ran in this time" />;
          const ofTeam = (of: Measure) => (name: string) =>
            hours(
              sum(
                rows.filter((it) => it.team === name),
                of,
              ),
            );
          const byStart = new Map<number, number>();
          for (const row of rows) {
            const start = Date.parse(row.period);
            byStart.set(start, (byStart.get(start) ?? 0) + row[measure]);
          }
          return (
            <>
              <Chart
                title={MEASURES[measure]}
                times={starts.map((start) => start / 1000)}
                values={starts.map((start) => byStart.get(start) ?? 0)}
                format={hours}
                barS={{ hour: 3600, day: 86400 }[by] ?? 30 * 86400}
              />
              <Section title="By team">
                <Table
                  label="Usage by team"
                  rows={[...new Set(rows.map((it) => it.team))].sort()}
                  keyOf={(name) => name}
                  empty={null}
                  columns={{
                    Team: (name) => name,
                    [MEASURES.sandbox_hours]: ofTeam("sandbox_hours"),
                    [MEASURES.vcpu_hours]: ofTeam("vcpu_hours"),
                    [MEASURES.memory_gib_hours]: ofTeam("memory_gib_hours"),
                  }}
                />
              </Section>
            </>
          );
        }}
      </Loaded>
    </>
  );
}
