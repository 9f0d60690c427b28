import { Plus, Search } from "lucide-preact";
import { useEffect, useRef } from "preact/hooks";
import { Link, useLocation } from "wouter-preact";
import { url } from "../api";
import { MIB, bytes, count } from "../format";
import { LIVE_MS, useApi } from "../queries";
import { useSession, useTeam, useTeamFilter } from "../session";
import { Action, Copyable } from "../ui/actions";
import { Loaded } from "../ui/Loaded";
import { CURSOR, Choices, Pager, useHere, useParameter } from "../ui/parameters";
import { Ago, Chips, Countdown, Empty, Header, Meter, None } from "../ui/parts";
import { Table } from "../ui/Table";
import { TeamPicker } from "../ui/TeamPicker";
import { Changes, askToCreate } from "./changes";
import { type Sandbox, StateBadge, metadataOf, pageOf } from "./model";

type Listing = {
  sandboxes: Sandbox[];
  next: string | null;
  read: number;
  running: number;
  paused: number;
};

const STATES = { live: "Live", running: "Running", paused: "Paused", ended: "Ended", all: "All" };
const PAGE = 50;
const TYPING_MS = 250;

export function SandboxList() {
  const { operator } = useSession();
  const [team, ownTeam] = [useTeamFilter(), useTeam()];
  const [[q], [chosen], [after]] = [useParameter("q"), useParameter("state"), useParameter(CURSOR)];
  const state = chosen || (q ? "all" : "live");
  const path = url("/console/sandboxes", { team, q, state, nextToken: after });
  const listing = useApi<Listing>(path, LIVE_MS);
  const totals = useRef("\u00a0"); // Kept while another list loads, so that nothing jumps.
  if (listing.data) {
    totals.current = `${count(listing.data.running)} running, ${count(listing.data.paused)} paused`;
  }
  const empty = (found: Listing) => {
    if (!q && !after && state === "live") return <FirstSteps />;
    return (
      <Empty title={found.next ? "No match yet" : q ? "No sandbox matches" : "No sandboxes here"}>
        {q && "Search for a part of an id, a template or metadata, or for an exact key=value."}
      </Empty>
    );
  };
  return (
    <>
      <Header title="Sandboxes" about={totals.current}>
        <TeamPicker all />
        <Action primary does={() => askToCreate(ownTeam)}>
          <Plus aria-hidden /> New sandbox
        </Action>
      </Header>
      <div class="toolbar">
        <SearchBox text={q} />
        <Choices name="state" label="State" value={state} of={STATES} />
      </div>
      <Loaded from={listing}>
        {(found) => {
          const isCut = found.next && found.sandboxes.length < PAGE;
          return (
            <>
              <Table
                label="Sandboxes"
                rows={found.sandboxes}
                keyOf={(it) => it.sandboxID + (it.state === "ended")}
                empty={empty(found)}
                columns={{
                  Sandbox: (it) => (
                    <>
                      <Link class="id" href={pageOf(it.sandboxID)}>
                        {it.sandboxID}
                      </Link>
                      <small>
                        {it.alias ?? it.templateID}, {bytes(it.memoryMB * MIB)}
                      </small>
                    </>
                  ),
                  State: (it) => <StateBadge sandbox={it} />,
                  Team: operator && ((it) => it.team),
                  Metadata: (it) => <Chips of={metadataOf(it)} most={2} />,
                  CPU: cpuOf,
                  Memory: memoryOf,
                  Time: timeOf,
                  Actions: (it) => <Changes sandbox={it} inList />,
                }}
              />
              {isCut && (
                <p class="muted">
                  A search for words reads {count(found.read)} sandboxes at a time. A whole id or a
                  key=value searches all of them at once.
                </p>
              )}
              <Pager next={found.next} more={isCut ? "Search further" : "Older"} />
            </>
          );
        }}
      </Loaded>
    </>
  );
}

const cpuOf = ({ use }: Sandbox) =>
  use ? <Meter part={use.cpuUsedPct / 100}>{Math.round(use.cpuUsedPct)}%</Meter> : <None />;

const memoryOf = ({ use }: Sandbox) =>
  use ? <Meter part={use.memUsed / use.memTotal}>{bytes(use.memUsed)}</Meter> : <None />;

function timeOf({ state, endAt, endedAt }: Sandbox) {
  return state === "running" && endAt ? (
    <span class="nowrap">
      <Countdown to={endAt} /> left
    </span>
  ) : (
    <span class="nowrap muted">
      {state} <Ago time={endedAt ?? endAt} />
    </span>
  );
}

function SearchBox({ text }: { text: string }) {
  const input = useRef<HTMLInputElement>(null);
  const timer = useRef<number>();
  const [, go] = useLocation();
  const here = useRef(useHere());
  here.current = useHere();
  useEffect(() => {
    if (timer.current === undefined) input.current!.value = text; // Unless typing goes on.
  }, [text]);
  useEffect(() => () => clearTimeout(timer.current), []);
  function search() {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      timer.current = undefined;
      go(here.current({ q: input.current!.value }), { replace: Boolean(text) });
    }, TYPING_MS);
  }
  return (
    <div class="search">
      <Search aria-hidden />
      <input
        ref={input}
        type="search"
        aria-label="Search"
        placeholder="Search by id, word or key=value"
        spellcheck={false}
        onInput={search}
      />
    </div>
  );
}

function FirstSteps() {
  const { domain, operator } = useSession();
  const program = `from e2b import Sandbox

sandbox = Sandbox.create(metadata={"job": "first"})
print(sandbox.commands.run("echo Hello from a microVM").stdout)`;
  return (
    <div class="card first-steps">
      <h2>Make a sandbox</h2>
      <p class="muted">
        None is running or paused. <Link href="/sandboxes?state=ended">Those that have ended</Link>{" "}
        have their own list.
      </p>
      <ol>
        <li>
          Point the E2B SDK at this server.{" "}
          {operator && <Link href="/keys">Make an API key if you have none.</Link>}
          <Copyable
            label="the commands"
            text={`pip install e2b\nexport E2B_DOMAIN=${domain}\nexport E2B_API_KEY=your-key`}
          />
          <small>
            On the server's own machine, <code>eval "$(e2b-compat env)"</code> sets both variables,
            and makes the SDK trust the server's certificate.
          </small>
        </li>
        <li>
          Run this in Python, and the sandbox appears here.
          <Copyable label="the program" text={program} />
        </li>
      </ol>
    </div>
  );
}
