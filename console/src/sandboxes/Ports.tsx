import { ExternalLink } from "lucide-preact";
import { SLOW_MS, useApi } from "../queries";
import { Loaded } from "../ui/Loaded";
import { Badge, Empty } from "../ui/parts";
import { Table } from "../ui/Table";
import { type Props, guestPath } from "./model";

type Port = { port: number; url: string; access: keyof typeof ACCESS };
const SSH = 22;
const ACCESS = {
  public: <Badge tone="good">Public</Badge>,
  token: <Badge tone="info">Needs the sandbox's token</Badge>,
  closed: <Badge tone="plain">Only inside the sandbox</Badge>,
};

export function Ports({ sandbox }: Props) {
  return (
    <Loaded from={useApi<Port[]>(guestPath(sandbox, "/ports"), SLOW_MS / 2)}>
      {(ports) => (
        <Table
          label="Listening ports"
          rows={ports}
          keyOf={(it) => it.port}
          empty={
            <Empty title="Nothing listens on a port">
              Start a server, such as <code>python3 -m http.server</code>, and its link appears
              here.
            </Empty>
          }
          columns={{
            Port: (it) => <strong>{it.port}</strong>,
            Address: (it) =>
              it.port === SSH ? (
                <span class="muted">SSH, which a browser cannot open</span>
              ) : it.access === "public" ? (
                <a href={it.url} target="_blank" rel="noopener noreferrer">
                  {it.url} <ExternalLink aria-hidden />
                </a>
              ) : (
                it.url
              ),
            Access: (it) => it.port !== SSH && ACCESS[it.access],
          }}
        />
      )}
    </Loaded>
  );
}
