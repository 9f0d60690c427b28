import { store } from "./store";

type Query = Record<string, string | number | boolean | null | undefined>;

/** A refusal by the server. The status is 0 if the server did not answer. */
export class Failure extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export const reachable = store(true);
export const segment = encodeURIComponent;

export function url(path: string, query: Query = {}): string {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const text = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
  return text ? `${path}?${text}` : path;
}

export async function request(path: string, options: RequestInit = {}): Promise<Response> {
  const response = await fetch(`/api${path}`, options).catch((error: unknown) => {
    if (options.signal?.aborted) throw error;
  });
  // An error that is not JSON comes from a proxy in front of a server that is down.
  const isOurs = response?.ok || response?.headers.get("content-type") === "application/json";
  reachable.set(Boolean(isOurs));
  if (!response || !isOurs) throw new Failure(0, "the server does not answer");
  if (!response.ok) throw new Failure(response.status, (await response.json()).message);
  return response;
}

export async function call<T = unknown>(method: string, path: string, body?: unknown): Promise<T> {
  const text = await (await request(path, { method, body: JSON.stringify(body) })).text();
  return text ? JSON.parse(text) : (undefined as T);
}

/** Read up to `limit` bytes of a reply whose length a guest decides. */
export async function readUpTo(response: Response, limit: number) {
  const reader = response.body!.getReader();
  const chunks: Uint8Array<ArrayBuffer>[] = [];
  let size = 0;
  while (size <= limit) {
    const { value } = await reader.read();
    if (!value) break;
    chunks.push(value);
    size += value.length;
  }
  await reader.cancel();
  return { content: new Blob(chunks).slice(0, limit), isWhole: size <= limit };
}
