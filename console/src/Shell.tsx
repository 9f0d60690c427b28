import {
  Box,
  ChartColumn,
  KeyRound,
  Layers,
  LockKeyhole,
  LogOut,
  Menu,
  Moon,
  Server,
  SquareTerminal,
  Sun,
  TriangleAlert,
  Users,
  Webhook as WebhookIcon,
} from "lucide-preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { Link, Redirect, Route, Switch, useLocation } from "wouter-preact";
import { reachable, url } from "./api";
import { Keys } from "./operator/Keys";
import { Nodes } from "./operator/Nodes";
import { Teams } from "./operator/Teams";
import { Usage } from "./operator/Usage";
import { Problems } from "./Problems";
import { SandboxList } from "./sandboxes/List";
import { SandboxPage } from "./sandboxes/Page";
import { Secrets } from "./Secrets";
import { signOut, useSession } from "./session";
import { BuildPage } from "./templates/Build";
import { TemplatePage } from "./templates/Template";
import { Templates } from "./templates/Templates";
import { theme, toggleTheme } from "./theme";
import { Action, Toasts } from "./ui/actions";
import { Dialogs } from "./ui/dialogs";
import { useParameter } from "./ui/parameters";
import { Empty, Header } from "./ui/parts";
import { WebhookPage, Webhooks } from "./Webhooks";

const FOR_ALL = [
  { path: "/sandboxes", name: "Sandboxes", Icon: Box, View: SandboxList },
  { path: "/templates", name: "Templates", Icon: Layers, View: Templates },
  { path: "/secrets", name: "Secrets", Icon: LockKeyhole, View: Secrets },
  { path: "/webhooks", name: "Webhooks", Icon: WebhookIcon, View: Webhooks },
  { path: "/problems", name: "Problems", Icon: TriangleAlert, View: Problems },
];
const FOR_OPERATOR = [
  { path: "/teams", name: "Teams", Icon: Users, View: Teams },
  { path: "/keys", name: "API keys", Icon: KeyRound, View: Keys },
  { path: "/usage", name: "Usage", Icon: ChartColumn, View: Usage },
  { path: "/nodes", name: "Nodes", Icon: Server, View: Nodes },
];

export function Shell() {
  const { operator } = useSession();
  const [path] = useLocation();
  const main = useRef<HTMLElement>(null);
  const page = path.split("/", 3).join("/"); // A sandbox's tabs are one page.
  const shownPage = useRef(page);
  useEffect(() => {
    if (shownPage.current === page) return;
    shownPage.current = page;
    main.current!.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [page]);
  return (
    <div class="shell">
      <a class="skip" href="#main">
        Skip to the content
      </a>
      <Sidebar />
      <main id="main" tabIndex={-1} ref={main}>
        {!reachable.use() && (
          <div class="offline" role="status">
            The server does not answer. This page catches up when it is back.
          </div>
        )}
        <Switch>
          <Route path="/">
            <Redirect to="/sandboxes" replace />
          </Route>
          {[...FOR_ALL, ...(operator ? FOR_OPERATOR : [])].map(({ path, View }) => (
            <Route key={path} path={path} component={View} />
          ))}
          <Route path="/sandboxes/:id/:tab?">
            {({ id, tab }) => <SandboxPage key={id} id={id} tab={tab ?? ""} />}
          </Route>
          <Route path="/templates/:id">{({ id }) => <TemplatePage id={id} />}</Route>
          <Route path="/builds/:id">{({ id }) => <BuildPage key={id} id={id} />}</Route>
          <Route path="/webhooks/:id">{({ id }) => <WebhookPage id={id} />}</Route>
          <Route>
            <Header title="No such page" />
            <Empty title="There is nothing at this address">
              {!operator && "Some pages are only for the server's operator. "}
              <Link href="/sandboxes">Go to the sandboxes</Link>
            </Empty>
          </Route>
        </Switch>
      </main>
      <Dialogs />
      <Toasts />
    </div>
  );
}

function Sidebar() {
  const { operator, teams, domain } = useSession();
  const [path] = useLocation();
  const [team] = useParameter("team");
  const [isOpen, setOpen] = useState(false);
  useEffect(() => setOpen(false), [path]);
  const isDark = theme.use() === "dark";
  const link = ({ path: target, name, Icon }: (typeof FOR_ALL)[number]) => (
    <Link
      key={target}
      href={url(target, { team: operator ? team : "" })}
      aria-current={path.replace("/builds", "/templates").startsWith(target) ? "page" : undefined}
    >
      <Icon aria-hidden /> {name}
    </Link>
  );
  return (
    <header class={`sidebar ${isOpen ? "open" : ""}`}>
      <div class="brand">
        <SquareTerminal aria-hidden /> e2b-compat
        <button
          class="quiet menu"
          aria-label="Menu"
          aria-expanded={isOpen}
          onClick={() => setOpen(!isOpen)}
        >
          <Menu aria-hidden />
        </button>
      </div>
      <nav aria-label="Main">
        {FOR_ALL.map(link)}
        {operator && <div class="group">Operator</div>}
        {operator && FOR_OPERATOR.map(link)}
      </nav>
      <div class="account">
        <div>
          <strong>{operator ? "Operator" : `Team ${teams[0]}`}</strong>
          <small>{domain}</small>
        </div>
        <Action quiet label={isDark ? "Light theme" : "Dark theme"} does={toggleTheme}>
          {isDark ? <Sun aria-hidden /> : <Moon aria-hidden />}
        </Action>
        <Action quiet label="Sign out" does={signOut}>
          <LogOut aria-hidden />
        </Action>
      </div>
    </header>
  );
}
