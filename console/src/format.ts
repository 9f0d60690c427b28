export const MIB = 2 ** 20;
let skewMs = 0;

/** Times are counted from the server's clock, since the browser's may be wrong. */
export const now = () => Date.now() + skewMs;
export function setServerTime(ms: number) {
  skewMs = ms - Date.now();
}

export const count = (value: number) => value.toLocaleString("en", { maximumFractionDigits: 2 });
export const plural = (value: number, one: string, many = `${one}s`) =>
  `${count(value)} ${value === 1 ? one : many}`;

export function bytes(value: number): string {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  const scaled = value / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${units[power]}`;
}

export function duration(ms: number): string {
  const s = Math.max(0, Math.floor(ms / 1000));
  const pair = (large: number, unit: string, small: number, next: string) =>
    `${Math.floor(large)} ${unit}` + (small >= 1 ? ` ${Math.floor(small)} ${next}` : "");
  if (s < 60) return `${s} s`;
  if (s < 3600) return pair(s / 60, "min", s % 60, "s");
  if (s < 86400) return pair(s / 3600, "h", (s / 60) % 60, "min");
  return pair(s / 86400, "d", (s / 3600) % 24, "h");
}

export function ago(time: string): string {
  const ms = now() - Date.parse(time);
  return ms < 60_000 ? "just now" : `${duration(ms).split(" ", 2).join(" ")} ago`;
}

const formatter = (options: Intl.DateTimeFormatOptions) => {
  const format = new Intl.DateTimeFormat(undefined, options);
  return (time: string) => (isNaN(Date.parse(time)) ? time : format.format(new Date(time)));
};
export const clock = formatter({ timeStyle: "medium", hourCycle: "h23" });
export const day = formatter({ dateStyle: "full" });
export const moment = formatter({ dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

/** Write an error of the server's as a sentence. */
export function sentence(error: unknown): string {
  const text = error instanceof Error ? error.message : String(error);
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}

/** Spell out the characters with which a name could hide a part of itself, or read backwards. */
export const visible = (text: string) =>
  text.replace(
    /[\p{Cc}\p{Bidi_Control}]/gu,
    (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

export const lines = (text: string) =>
  text
    .split("\n")
    .map((each) => each.trim())
    .filter(Boolean);

/** Parse lines of `key=value`. */
export function pairs(text: string): Record<string, string> {
  return Object.fromEntries(
    lines(text).map((line) => {
      const at = line.indexOf("=");
      if (at < 1) throw new Error(`write each line as key=value, unlike "${line}"`);
      return [line.slice(0, at).trim(), line.slice(at + 1).trim()];
    }),
  );
}
