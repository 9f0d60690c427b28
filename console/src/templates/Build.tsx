import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { request, segment, url } from "../api";
import { clock, count } from "../format";
import { useLoaded } from "../queries";
import { useTeam } from "../session";
import { Loaded } from "../ui/Loaded";
import { Empty, Header, Notice } from "../ui/parts";
import { type Status, StatusBadge, isFinished } from "./model";

type Line = { timestamp: string; level: string; message: string };
type Progress = { status: Status; reason?: { message: string; step: string | null } };

const PAGE = 100;
const FOLLOWING_MS = 1000;
const BLOCK_LINES = 200;
// eslint-disable-next-line no-control-regex
const COLOURS = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function BuildPage({ id }: { id: string }) {
  const team = useTeam();
  const lines = useRef<Line[]>([]).current;
  const path = `/templates/-/builds/${segment(id)}/status`; // A build is found by its id alone.

  async function readOn(signal: AbortSignal): Promise<Progress & { lines: Line[] }> {
    for (;;) {
      const logsOffset = lines.length;
      const reply = await request(url(path, { team, logsOffset }), { signal });
      const { status, reason, logEntries } = await reply.json();
      lines.splice(logsOffset, logEntries.length, ...logEntries);
      if (logEntries.length < PAGE) return { status, reason, lines: [...lines] };
    }
  }

  const loading = useLoaded(
    url(path, { team }),
    readOn,
    (it) => !isFinished(it.status) && FOLLOWING_MS,
  );
  return (
    <>
      <Header
        title={`Build ${id.slice(0, 8)}`}
        about={loading.data && `${count(loading.data.lines.length)} lines`}
        back={["Builds", url("/templates", { team, list: "builds" })]}
        badge={loading.data && <StatusBadge status={loading.data.status} />}
      />
      <Loaded from={loading}>
        {({ reason, lines }) => (
          <>
            {reason && (
              <Notice tone="bad">
                {reason.step && <strong>Step {reason.step} failed. </strong>}
                <span class="verbatim">{reason.message}</span>
              </Notice>
            )}
            {lines.length ? <Log lines={lines} /> : <Empty title="Nothing has been logged" />}
          </>
        )}
      </Loaded>
    </>
  );
}

/** It follows the end, unless the reader has scrolled up. */
function Log({ lines }: { lines: Line[] }) {
  const element = useRef<HTMLDivElement>(null);
  const follows = useRef(true);
  useLayoutEffect(() => {
    if (follows.current) element.current!.scrollTop = element.current!.scrollHeight;
  }, [lines.length]);
  const starts = Array.from(
    { length: Math.ceil(lines.length / BLOCK_LINES) },
    (_, n) => n * BLOCK_LINES,
  );
  return (
    <div
      class="screen log"
      role="log"
      aria-label="Build log"
      tabIndex={0}
      ref={element}
      onScroll={({ currentTarget: it }) =>
        (follows.current = it.scrollHeight - it.scrollTop - it.clientHeight < 40)
      }
    >
      {starts.map((start) => (
        <Block
          key={start}
          lines={lines}
          start={start}
          end={Math.min(start + BLOCK_LINES, lines.length)}
        />
      ))}
    </div>
  );
}

/** Lines never change, so a long log draws only its last block again. */
function Block({ lines, start, end }: { lines: Line[]; start: number; end: number }) {
  return useMemo(
    () => (
      <div>
        {lines.slice(start, end).map((line, place) => (
          <div key={place} class={line.level}>
            <time>{clock(line.timestamp)}</time> {line.message.replace(COLOURS, "")}
          </div>
        ))}
      </div>
    ),
    [start, end],
  );
}
