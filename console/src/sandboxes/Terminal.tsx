import { useEffect, useRef, useState } from "preact/hooks";
import { sentence } from "../format";
import { Badge } from "../ui/parts";
import { type Props, guestPath } from "./model";
import type { Shell, Status } from "./shell";

export function Terminal({ sandbox, isShown }: Props & { isShown: boolean }) {
  const element = useRef<HTMLDivElement>(null);
  const [shell, setShell] = useState<Shell>();
  const [status, setStatus] = useState<Status>({ state: "connecting" });
  const [attempt, setAttempt] = useState(0);

  useEffect(() => {
    setStatus({ state: "connecting" });
    const path = guestPath(sandbox, "/terminal", { shell: crypto.randomUUID() });
    // The emulator is larger than all the rest of the console, so it is loaded on demand.
    const opening = import("./shell").then(
      ({ Shell }) => new Shell(element.current!, path, setStatus),
    );
    const reason = "the terminal could not be loaded; reload the page";
    opening.then(setShell, () => setStatus({ state: "ended", reason }));
    return () =>
      void opening.then(
        (it) => it.close(),
        () => {},
      );
  }, [attempt]);
  useEffect(() => shell?.setRunning(sandbox.state === "running"), [shell, sandbox.state]);
  useEffect(() => void (isShown && shell?.focus()), [shell, isShown]);

  return (
    <section aria-label="Terminal" hidden={!isShown}>
      <div class="screen" ref={element} />
      <div class="toolbar" role="status">
        <div class="row">
          {status.state === "open" && <Badge tone="good">Connected</Badge>}
          {status.state === "connecting" && <Badge tone="warn">Connecting</Badge>}
          {status.state === "ended" && <Badge tone="plain">Ended</Badge>}
          {status.reason && <span class="muted">{sentence(status.reason)}</span>}
          {status.state === "ended" && (
            <button onClick={() => setAttempt(attempt + 1)}>New shell</button>
          )}
        </div>
        <small>Shift+Tab leaves the terminal. Leaving this sandbox's page ends the shell.</small>
      </div>
    </section>
  );
}
