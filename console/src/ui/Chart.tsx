import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { theme } from "../theme";

type Props = {
  title: string;
  /** In seconds since 1970. */
  times: number[];
  values: (number | null)[];
  format: (value: number) => string;
  /** The top of the scale. Without it, the values decide. */
  most?: number;
  /** With this width in seconds, the values are bars over periods of UTC. */
  barS?: number;
};

const HEIGHT = 190;

export function Chart({ title, times, values, format, most, barS }: Props) {
  const element = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>();
  const shownTheme = theme.use();

  useLayoutEffect(() => {
    const box = element.current!;
    const style = getComputedStyle(box);
    const colour = (name: string) => style.getPropertyValue(`--${name}`);
    const axis = {
      stroke: colour("muted"),
      font: `12px ${style.fontFamily}`,
      ticks: { show: false },
      grid: { stroke: colour("line"), width: 1 },
    };
    const options: uPlot.Options = {
      width: box.clientWidth,
      height: HEIGHT,
      cursor: { y: false, drag: { x: false } },
      ...(barS && { tzDate: (time) => uPlot.tzDate(new Date(time * 1000), "Etc/UTC") }),
      scales: {
        x: { range: (_, from, to) => (barS ? [from - barS / 2, to + barS / 2] : [from, to + 1]) },
        y: { range: (_, _least, top) => [0, most ?? (top * 1.1 || 1)] },
      },
      axes: [
        { ...axis, grid: { show: false }, space: 90, size: 32, values: timeLabels(barS) },
        {
          ...axis,
          size: 68,
          gap: 8,
          values: (_, marks) => marks.map(format),
          ...(most && { splits: [0, most / 4, most / 2, most * 0.75, most] }),
        },
      ],
      series: [
        {
          label: "Time",
          value: barS ? "{YYYY}-{MM}-{DD} {HH}:00 UTC" : "{MMM} {D}, {HH}:{mm}:{ss}",
        },
        {
          label: title,
          stroke: colour("accent"),
          fill: colour("accent") + (barS ? "99" : "22"),
          width: barS ? 0 : 1.5,
          value: (_, value) => (value == null ? "--" : format(value)),
          ...(barS && { paths: uPlot.paths.bars!({ size: [0.7, 48] }), points: { show: false } }),
        },
      ],
    };
    const made = (plot.current = new uPlot(options, [times, values], box));
    const sizes = new ResizeObserver(() =>
      made.setSize({ width: box.clientWidth, height: HEIGHT }),
    );
    sizes.observe(box);
    return () => {
      sizes.disconnect();
      made.destroy();
    };
  }, [title, most, barS, shownTheme]);

  useLayoutEffect(() => plot.current!.setData([times, values]), [times, values]);

  const known = values.filter((each) => each !== null);
  const peak = known.reduce((a, b) => Math.max(a, b), 0);
  const summary = barS
    ? `${format(known.reduce((a, b) => a + b, 0))} in all`
    : `${format(known.at(-1) ?? 0)} last, ${format(peak)} at most`;
  return (
    <figure class="card chart" aria-label={title}>
      <figcaption>
        <h2>{title}</h2>
        <span class="muted">{summary}</span>
      </figcaption>
      <div ref={element} aria-hidden />
    </figure>
  );
}

/** uPlot's table of formats, by the distance between two labels in seconds. */
function timeLabels(barS = 0): uPlot.Axis.TimeValuesConfig {
  const formats = [
    [28 * 86400, "{MMM} {YYYY}"],
    [86400, "{MMM} {D}"],
    [60, barS >= 86400 ? "{MMM} {D}" : "{HH}:{mm}"],
    [0.001, "{HH}:{mm}:{ss}"],
  ];
  return formats.map((each) => [...each, null, null, null, null, null, null, 1]);
}
