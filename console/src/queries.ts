import { QueryCache, QueryClient, useQuery } from "@tanstack/preact-query";
import { useRef } from "preact/hooks";
import { Failure, request } from "./api";

export const LIVE_MS = 2000;
export const SLOW_MS = 10_000;
export const SESSION = "/session";
// A view waits this many times as long as its last answer took, so it cannot keep a server busy.
const REST_FACTOR = 10;
const LONGEST_REST_MS = 30_000;

export const queries: QueryClient = new QueryClient({
  queryCache: new QueryCache({
    onError(error) {
      if (error instanceof Failure && [401, 403].includes(error.status)) checkSession();
    },
  }),
  defaultOptions: { queries: { retry: false, networkMode: "always", gcTime: 60_000 } },
});

export function checkSession() {
  void queries.invalidateQueries({ queryKey: [SESSION] }, { cancelRefetch: false });
}

export type Loading<T> = { data: T | undefined; error: Error | null; refetch: () => unknown };
type Pace<T> = number | false | ((data: T) => number | false);

/** Load something, and again at `pace` while the page is visible. A failure is always retried. */
export function useLoaded<T>(
  key: string,
  load: (signal: AbortSignal) => Promise<T>,
  pace: Pace<T>,
): Loading<T> {
  const tookMs = useRef(0);
  const { data, error, refetch } = useQuery({
    queryKey: [key],
    async queryFn({ signal }) {
      const began = performance.now();
      const loaded = await load(signal);
      tookMs.current = performance.now() - began;
      return loaded;
    },
    refetchInterval({ state: { data, error } }) {
      if (error) return error instanceof Failure && error.status ? SLOW_MS / 2 : LIVE_MS;
      const wanted = typeof pace === "function" ? data !== undefined && pace(data) : pace;
      return wanted && Math.max(wanted, Math.min(REST_FACTOR * tookMs.current, LONGEST_REST_MS));
    },
  });
  // The library clears the error of a view without data at each retry, which would flicker.
  const last = useRef({ key, error });
  if (error || data !== undefined || last.current.key !== key) last.current = { key, error };
  return { data, error: last.current.error, refetch };
}

export function useApi<T>(path: string, pace: Pace<T> = SLOW_MS): Loading<T> {
  return useLoaded<T>(path, async (signal) => (await request(path, { signal })).json(), pace);
}

export type Page<T> = { items: T[]; next: string | null };

export async function loadPage<T>(path: string, signal?: AbortSignal): Promise<Page<T>> {
  const response = await request(path, { signal });
  return { items: await response.json(), next: response.headers.get("x-next-token") };
}

export function usePage<T>(path: string, pace: Pace<Page<T>> = SLOW_MS): Loading<Page<T>> {
  return useLoaded(`page ${path}`, (signal) => loadPage<T>(path, signal), pace);
}
