import { Plus, Trash2 } from "lucide-preact";
import { call, url } from "./api";
import { usePage } from "./queries";
import { useTeam } from "./session";
import { Action } from "./ui/actions";
import { ask, askFirst } from "./ui/dialogs";
import { Loaded } from "./ui/Loaded";
import { CURSOR, Pager, useParameter } from "./ui/parameters";
import { Ago, Empty, Field, Header } from "./ui/parts";
import { Table } from "./ui/Table";
import { TeamPicker } from "./ui/TeamPicker";

type Secret = {
  secretID: string;
  name: string;
  placeholder: string;
  currentVersion: number;
  updatedAt: string;
};

const VALUE = (
  <Field
    label="Value"
    name="value"
    type="password"
    required
    hint="Nobody can read it again, here or through the API."
  />
);

export function Secrets() {
  const team = useTeam();
  const [after] = useParameter(CURSOR);
  const path = (secret: Secret) => url(`/secrets/${secret.secretID}`, { team });
  const askToCreate = () =>
    ask({
      title: "New secret",
      verb: "Save",
      body: (
        <>
          <Field label="Name" name="name" required />
          {VALUE}
        </>
      ),
      does: (answers) =>
        call("POST", url("/secrets", { team }), {
          name: answers("name").trim(),
          value: answers("value"),
        }),
    });
  const askToReplace = (secret: Secret) =>
    ask({
      title: `Replace the value of ${secret.name}`,
      verb: "Replace",
      body: VALUE,
      does: (answers) => call("POST", path(secret), { value: answers("value") }),
    });
  const askToDelete = (secret: Secret) =>
    askFirst(
      `Delete ${secret.name}?`,
      "Requests that need it are refused from now on.",
      "Delete",
      () => call("DELETE", path(secret)),
    );
  return (
    <>
      <Header title="Secrets" about="The gateway adds them to requests. Sandboxes never see them.">
        <TeamPicker />
        <Action primary does={askToCreate}>
          <Plus aria-hidden /> New secret
        </Action>
      </Header>
      <Loaded from={usePage<Secret>(url("/secrets", { team, nextToken: after }))}>
        {({ items, next }) => (
          <>
            <Table
              label="Secrets"
              rows={items}
              keyOf={(it) => it.secretID}
              empty={
                <Empty title="No secrets">
                  Save one, and then put its placeholder into a header of a network policy.
                </Empty>
              }
              columns={{
                Name: (it) => <strong>{it.name}</strong>,
                Placeholder: (it) => <code>{it.placeholder}</code>,
                Version: (it) => it.currentVersion,
                Changed: (it) => <Ago time={it.updatedAt} />,
                Actions: (it) => (
                  <>
                    <Action label={`Replace ${it.name}`} does={() => askToReplace(it)}>
                      Replace
                    </Action>
                    <Action quiet label={`Delete ${it.name}`} does={() => askToDelete(it)}>
                      <Trash2 aria-hidden />
                    </Action>
                  </>
                ),
              }}
            />
            <Pager next={next} />
          </>
        )}
      </Loaded>
    </>
  );
}
