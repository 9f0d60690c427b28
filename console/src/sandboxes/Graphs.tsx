import { bytes } from "../format";
import { useApi } from "../queries";
import { Chart } from "../ui/Chart";
import { Loaded } from "../ui/Loaded";
import { Empty } from "../ui/parts";
import { type Props, type Sample, apiPath } from "./model";

const SAMPLED_MS = 5000;
// Samples get rarer as they age. A silence much longer than those around it is a pause.
const GAP_FACTOR = 4;

export function Graphs({ sandbox }: Props) {
  const path = apiPath(sandbox, "/metrics");
  const loading = useApi<Sample[]>(path, sandbox.state === "running" && SAMPLED_MS);
  return (
    <Loaded from={loading}>
      {(samples) => {
        const last = samples.at(-1);
        if (!last) return <Empty title="No samples">A running sandbox is sampled every 5 s.</Empty>;
        const points = withGaps(samples);
        const line = (field: keyof Sample) => ({
          times: points.map(([time]) => time),
          values: points.map(([, sample]) => sample?.[field] ?? null),
        });
        const most = (field: keyof Sample) =>
          samples.reduce((top, it) => Math.max(top, it[field]), 1);
        const percent = (value: number) => `${Math.round(value)}%`;
        return (
          <div class="charts">
            <Chart title="CPU" {...line("cpuUsedPct")} format={percent} most={100} />
            <Chart title="Memory" {...line("memUsed")} format={bytes} most={most("memTotal")} />
            <Chart title="Disk" {...line("diskUsed")} format={bytes} most={most("diskTotal")} />
          </div>
        );
      }}
    </Loaded>
  );
}

function withGaps(samples: Sample[]): [number, Sample | null][] {
  const after = (place: number) =>
    (samples[place + 1]?.timestampUnix ?? NaN) - (samples[place]?.timestampUnix ?? NaN) || 5;
  return samples.flatMap((sample, place): [number, Sample | null][] => {
    const time = sample.timestampUnix;
    const isGap = after(place) > GAP_FACTOR * Math.max(after(place - 1), after(place + 1));
    return isGap
      ? [
          [time, sample],
          [time + 1, null],
        ]
      : [[time, sample]];
  });
}
