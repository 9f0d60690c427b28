import { Download, File, Folder, Upload } from "lucide-preact";
import { Fragment } from "preact";
import { useRef, useState } from "preact/hooks";
import { Link } from "wouter-preact";
import { readUpTo, request } from "../api";
import { MIB, bytes, count, plural, sentence, visible } from "../format";
import { SLOW_MS, useLoaded } from "../queries";
import { change, tell } from "../ui/actions";
import { askFirst } from "../ui/dialogs";
import { Loaded } from "../ui/Loaded";
import { useHere, useParameter } from "../ui/parameters";
import { Ago, Empty } from "../ui/parts";
import { Table } from "../ui/Table";
import { type Props, type Sandbox, guestPath } from "./model";
import { Preview } from "./Preview";

type Entry = {
  name: string;
  path: string;
  type: string;
  size: string;
  permissions: string;
  owner: string;
  modifiedTime: string;
  symlinkTarget?: string;
};

const HOME = "~";
const MAX_LISTING_BYTES = 32 * MIB;
const MOST_SHOWN = 300;
const isDirectory = (entry: Entry) => entry.type === "FILE_TYPE_DIRECTORY";
const isFile = (entry: Entry) => entry.type === "FILE_TYPE_FILE";
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const inside = (directory: string, name: string) => `${directory.replace(/\/$/, "")}/${name}`;

async function list(path: string, signal: AbortSignal): Promise<Entry[]> {
  const { content, isWhole } = await readUpTo(await request(path, { signal }), MAX_LISTING_BYTES);
  if (!isWhole) throw new Error("this directory is too large to list; use the terminal");
  const entries: Entry[] = JSON.parse(await content.text()).entries ?? [];
  return entries.sort((a, b) => +isDirectory(b) - +isDirectory(a) || byName(a.name, b.name));
}

export function Files({ sandbox }: Props) {
  const [[directory], [file]] = [useParameter("path"), useParameter("file")];
  if (!file) return <Directory key={directory} sandbox={sandbox} path={directory || HOME} />;
  return (
    <>
      <div class="toolbar">
        <Crumbs path={file} />
        <a class="button" href={`/api${guestPath(sandbox, "/file", { path: file })}`} download>
          <Download aria-hidden /> Download
        </a>
      </div>
      <Preview sandbox={sandbox} path={file} />
    </>
  );
}

function Directory({ sandbox, path }: Props & { path: string }) {
  const route = guestPath(sandbox, "/directory", { path });
  const loading = useLoaded(route, (signal) => list(route, signal), SLOW_MS);
  const [filter, setFilter] = useState("");
  const here = useHere();
  // Only the guest knows where the home is, and it says so in each entry's path.
  const home = path === HOME && loading.data?.[0]?.path.replace(/\/[^/]*$/, "");
  const name = (it: Entry) => {
    const target: Record<string, string> = isDirectory(it) ? { path: it.path } : { file: it.path };
    const text = <bdi>{visible(it.name)}</bdi>;
    return (
      <span class="file">
        {isDirectory(it) ? <Folder aria-label="Directory" /> : <File aria-hidden />}
        {isDirectory(it) || isFile(it) ? <Link href={here(target)}>{text}</Link> : text}
        {it.symlinkTarget && <bdi class="muted">→ {visible(it.symlinkTarget)}</bdi>}
      </span>
    );
  };
  return (
    <>
      <div class="toolbar">
        <Crumbs path={home || path} />
        <div class="row">
          <input
            type="search"
            aria-label="Filter"
            placeholder="Filter"
            onInput={(event) => setFilter(event.currentTarget.value.toLowerCase())}
          />
          {loading.data && <Uploader sandbox={sandbox} directory={path} entries={loading.data} />}
        </div>
      </div>
      <Loaded from={loading}>
        {(entries) => {
          const found = entries.filter((it) => it.name.toLowerCase().includes(filter));
          return (
            <>
              <Table
                label="Files"
                rows={found.slice(0, MOST_SHOWN)}
                keyOf={(it) => it.path}
                empty={<Empty title={filter ? "No name matches" : "This directory is empty"} />}
                columns={{
                  Name: name,
                  Size: (it) => isFile(it) && <span class="nowrap">{bytes(Number(it.size))}</span>,
                  Owner: (it) => visible(it.owner),
                  Mode: (it) => <code class="muted nowrap">{it.permissions}</code>,
                  Changed: (it) => <Ago time={it.modifiedTime} />,
                  Actions: (it) =>
                    isFile(it) && (
                      <a
                        class="button quiet"
                        aria-label={`Download ${visible(it.name)}`}
                        href={`/api${guestPath(sandbox, "/file", { path: it.path })}`}
                        download
                      >
                        <Download aria-hidden />
                      </a>
                    ),
                }}
              />
              {found.length > MOST_SHOWN && (
                <p class="muted">
                  These are the first {MOST_SHOWN} of {count(found.length)}. The filter finds the
                  others.
                </p>
              )}
            </>
          );
        }}
      </Loaded>
    </>
  );
}

function Crumbs({ path }: { path: string }) {
  const here = useHere();
  const parts = path.split("/").filter(Boolean);
  const upTo = (end: number) => (path.startsWith("/") ? "/" : "") + parts.slice(0, end).join("/");
  return (
    <nav class="crumbs" aria-label="Path">
      <Link href={here({ path: "/", file: "" })} aria-label="The root directory">
        /
      </Link>
      {parts.map((part, place) => (
        <Fragment key={place}>
          {place > 0 && <span class="muted">/</span>}
          {place === parts.length - 1 ? (
            <strong>{visible(part)}</strong>
          ) : (
            <Link href={here({ path: upTo(place + 1), file: "" })}>{visible(part)}</Link>
          )}
        </Fragment>
      ))}
    </nav>
  );
}

function Uploader({
  sandbox,
  directory,
  entries,
}: Props & { directory: string; entries: Entry[] }) {
  const input = useRef<HTMLInputElement>(null);
  const [busy, setBusy] = useState(false);
  function chosen() {
    const files = [...input.current!.files!];
    input.current!.value = "";
    const taken = files.filter((file) => entries.some((it) => it.name === file.name));
    const send = () => upload(sandbox, directory, files);
    if (taken.length) {
      const names = taken.map((each) => each.name).join(", ");
      return askFirst("Replace files?", `This directory already has ${names}.`, "Replace", send);
    }
    setBusy(true);
    change(send)
      .then(tell, (error) => tell(sentence(error), true))
      .finally(() => setBusy(false));
  }
  return (
    <>
      <input ref={input} type="file" multiple hidden onChange={chosen} />
      <button aria-busy={busy} onClick={() => input.current!.click()}>
        <Upload aria-hidden /> Upload
      </button>
    </>
  );
}

async function upload(sandbox: Sandbox, directory: string, files: globalThis.File[]) {
  for (const file of files) {
    const path = guestPath(sandbox, "/file", { path: inside(directory, file.name) });
    await (await request(path, { method: "PUT", body: file })).text();
  }
  return `Uploaded ${plural(files.length, "file")}.`;
}
