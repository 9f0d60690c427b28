import { Box, Camera, GitFork, Plus, Trash2, Undo2 } from "lucide-preact";
import { Link } from "wouter-preact";
import { call } from "../api";
import { SLOW_MS, useApi } from "../queries";
import { type Snapshot, askToDelete } from "../templates/model";
import { Action } from "../ui/actions";
import { askFirst } from "../ui/dialogs";
import { Loaded } from "../ui/Loaded";
import { Ago, Empty } from "../ui/parts";
import { askToCreate, askToSnapshot } from "./changes";
import { type Props, type Sandbox, StateBadge, apiPath, consolePath, pageOf } from "./model";

type Node = ((Sandbox & { forked: boolean }) | Snapshot) & {
  createdAt: string | null;
  children: Node[];
};

export function Family({ sandbox }: Props) {
  const path = consolePath(sandbox, "/family");
  return (
    <Loaded from={useApi<{ root: Node; complete: boolean }>(path, SLOW_MS / 2)}>
      {({ root, complete }) =>
        root.children.length ? (
          <>
            <ul class="tree card" aria-label="Snapshots and forks">
              <Branch node={root} sandbox={sandbox} />
            </ul>
            {!complete && <p class="muted">This family is too large to be shown whole.</p>}
          </>
        ) : (
          <Empty title="No snapshots or forks">
            <p>A snapshot lets you roll this sandbox back, or start others from the same state.</p>
            {sandbox.state === "running" && (
              <Action does={() => askToSnapshot(sandbox)}>
                <Camera aria-hidden /> Take a snapshot
              </Action>
            )}
          </Empty>
        )
      }
    </Loaded>
  );
}

function Branch({ node, parent, sandbox }: Props & { node: Node; parent?: Node }) {
  const isThis = (each?: Node) =>
    each && "sandboxID" in each && each.sandboxID === sandbox.sandboxID;
  return (
    <li>
      {"sandboxID" in node ? (
        <div class={`node ${isThis(node) ? "current" : ""}`}>
          {node.forked ? <GitFork aria-label="Fork" /> : <Box aria-label="Sandbox" />}
          <Link class="id" href={`${pageOf(node.sandboxID)}/snapshots`} aria-current={isThis(node)}>
            {node.sandboxID}
          </Link>
          <StateBadge sandbox={node} />
          <small>
            <Ago time={node.createdAt} />
          </small>
        </div>
      ) : (
        <div class="node">
          <Camera aria-label="Snapshot" />
          <code>{node.snapshotID}</code>
          <small>
            <Ago time={node.createdAt} />
          </small>
          <div class="row end">
            {sandbox.state !== "ended" && (isThis(parent) || node.children.some(isThis)) && (
              <Action does={() => askToRollBack(sandbox, node.snapshotID)}>
                <Undo2 aria-hidden /> Roll back
              </Action>
            )}
            <Action
              quiet
              label={`New sandbox from ${node.snapshotID}`}
              does={() => askToCreate(sandbox.team, node.snapshotID)}
            >
              <Plus aria-hidden />
            </Action>
            <Action
              quiet
              label={`Delete ${node.snapshotID}`}
              does={() => askToDelete(sandbox.team, node.snapshotID)}
            >
              <Trash2 aria-hidden />
            </Action>
          </div>
        </div>
      )}
      {node.children.length > 0 && (
        <ul>
          {node.children.map((child) => (
            <Branch
              key={"sandboxID" in child ? child.sandboxID : child.snapshotID}
              {...{ node: child, parent: node, sandbox }}
            />
          ))}
        </ul>
      )}
    </li>
  );
}

function askToRollBack(sandbox: Sandbox, snapshotID: string) {
  const warning = `${sandbox.sandboxID} loses all that has happened in it since this snapshot.`;
  askFirst(`Roll back to ${snapshotID}?`, warning, "Roll back", async () => {
    await call("POST", apiPath(sandbox, "/rollback"), { snapshotID });
    return "Rolled back.";
  });
}
