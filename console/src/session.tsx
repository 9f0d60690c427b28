import { type ComponentChildren, createContext } from "preact";
import { useContext } from "preact/hooks";
import { useLocation } from "wouter-preact";
import { call, request } from "./api";
import { setServerTime } from "./format";
import { SESSION, queries, useLoaded } from "./queries";
import { SignIn } from "./SignIn";
import { Loaded } from "./ui/Loaded";
import { useParameter } from "./ui/parameters";

type Session = {
  signedIn: true;
  operator: boolean;
  teams: string[];
  domain: string;
  historyDays: number;
  historyCommands: boolean;
};

const Current = createContext<Session | null>(null);
export const useSession = () => useContext(Current)!;

async function loadSession(signal: AbortSignal): Promise<Session | { signedIn: false }> {
  const { now, ...session } = await (await request(SESSION, { signal })).json();
  if (now) setServerTime(now * 1000);
  return session;
}

/** Shows its children to those who are signed in. Signing in keeps the URL that was asked for. */
export function SessionGate({ children }: { children: ComponentChildren }) {
  const [path] = useLocation();
  const loading = useLoaded(SESSION, loadSession, false);
  return (
    <Loaded from={loading}>
      {(session) =>
        session.signedIn && path !== "/sign-in" ? (
          <Current.Provider value={session}>{children}</Current.Provider>
        ) : (
          <SignIn />
        )
      }
    </Loaded>
  );
}

export async function signOut() {
  await call("DELETE", SESSION);
  await queries.resetQueries();
}

/** The team in the URL. For the operator it is empty if all teams are shown. */
export function useTeamFilter(): string {
  const { operator, teams } = useSession();
  const [chosen] = useParameter("team");
  return operator ? chosen : teams[0]!;
}

/** The team of a view that can show only one. */
export const useTeam = () => useTeamFilter() || "default";
