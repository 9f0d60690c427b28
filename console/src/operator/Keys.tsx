import { Plus } from "lucide-preact";
import { call } from "../api";
import { moment, now } from "../format";
import { useApi } from "../queries";
import { useSession, useTeam, useTeamFilter } from "../session";
import { Action, Copyable } from "../ui/actions";
import { ask, askFirst } from "../ui/dialogs";
import { Loaded } from "../ui/Loaded";
import { Ago, Badge, Empty, Field, Header, None, SelectField } from "../ui/parts";
import { Table } from "../ui/Table";
import { TeamPicker } from "../ui/TeamPicker";

type Key = {
  id: string;
  team: string;
  label: string;
  created: string;
  expires: string | null;
  last_used: string | null;
};

const ROUTE = "/operator/keys";

export function Keys() {
  const { teams } = useSession();
  const [team, usualTeam] = [useTeamFilter(), useTeam()];
  return (
    <>
      <Header title="API keys" about="A key opens the API and this console for one team">
        <TeamPicker all />
        <Action primary does={() => askToCreate(teams, usualTeam)}>
          <Plus aria-hidden /> New key
        </Action>
      </Header>
      <Loaded from={useApi<Key[]>(ROUTE)}>
        {(keys) => (
          <Table
            label="API keys"
            rows={keys.filter((it) => !team || it.team === team)}
            keyOf={(it) => it.id}
            empty={<Empty title="This team has no keys" />}
            columns={{
              Id: (it) => <code>{it.id}</code>,
              Team: (it) => it.team,
              Label: (it) => it.label || <None />,
              Created: (it) => <Ago time={it.created} />,
              "Last used": (it) => <Ago time={it.last_used} />,
              Expires: ({ expires }) =>
                !expires ? (
                  "Never"
                ) : Date.parse(expires) < now() ? (
                  <Badge tone="bad">Expired</Badge>
                ) : (
                  moment(expires)
                ),
              Actions: (it) => (
                <Action label={`Revoke ${it.id}`} does={() => askToRevoke(it)}>
                  Revoke
                </Action>
              ),
            }}
          />
        )}
      </Loaded>
    </>
  );
}

function askToCreate(teams: string[], usualTeam: string) {
  ask({
    title: "New API key",
    verb: "Create",
    body: (
      <>
        <SelectField label="For team" name="team">
          {teams.map((name) => (
            <option key={name} selected={name === usualTeam}>
              {name}
            </option>
          ))}
        </SelectField>
        <Field label="Label" name="label" maxLength={100} hint="Something to know it by." />
        <Field
          label="Days until it expires"
          name="days"
          type="number"
          min={1}
          max={36500}
          placeholder="Never"
        />
      </>
    ),
    async does(answers) {
      const days = Number(answers("days"));
      const expires = days ? new Date(now() + days * 86400_000).toISOString() : null;
      const made = await call<{ key: string }>("POST", ROUTE, {
        team: answers("team"),
        label: answers("label"),
        expires,
      });
      ask({
        title: "Your new key",
        body: (
          <>
            <p>Copy it now. It cannot be shown again.</p>
            <Copyable label="the key" text={made.key} />
          </>
        ),
      });
    },
  });
}

function askToRevoke(key: Key) {
  const warning = "Its clients are refused from now on, and its sign-ins and terminals end.";
  askFirst(`Revoke the key ${key.id}?`, warning, "Revoke", () =>
    call("DELETE", `${ROUTE}/${key.id}`),
  );
}
