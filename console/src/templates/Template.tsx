import { Plus, Share2, Tag, Trash2 } from "lucide-preact";
import { useLocation } from "wouter-preact";
import { call, segment, url } from "../api";
import { MIB, bytes, lines, plural } from "../format";
import { LIVE_MS, useApi } from "../queries";
import { askToCreate } from "../sandboxes/changes";
import { useSession, useTeam } from "../session";
import { Action } from "../ui/actions";
import { ask, askFirst } from "../ui/dialogs";
import { Loaded } from "../ui/Loaded";
import { Ago, Chips, Empty, Facts, Field, Header, Section } from "../ui/parts";
import { Table } from "../ui/Table";
import { type Build, StatusBadge, type Template, askToDelete, nameOf } from "./model";
import { BuildLink } from "./Templates";

type Described = Template & { builds: Build[] };
type TagRow = { tag: string; buildID: string; createdAt: string };

export function TemplatePage({ id }: { id: string }) {
  const { operator } = useSession();
  const team = useTeam();
  const [, go] = useLocation();
  const loading = useApi<Described>(url(`/templates/${segment(id)}`, { team }), 2 * LIVE_MS);
  const template = loading.data;
  const [name, list] = [template ? nameOf(template) : id, url("/templates", { team })];
  const isOwn = template && !template.public;
  return (
    <>
      <Header
        title={name}
        back={["Templates", list]}
        badge={template && <StatusBadge status={template.buildStatus} />}
      >
        {template && (
          <Action does={() => askToCreate(team, name)}>
            <Plus aria-hidden /> New sandbox
          </Action>
        )}
        {isOwn && operator && (
          <Action does={() => askToPublish(team, name)}>
            <Share2 aria-hidden /> Publish
          </Action>
        )}
        {isOwn && (
          <Action danger does={() => askToDelete(team, name, () => go(list))}>
            <Trash2 aria-hidden /> Delete
          </Action>
        )}
      </Header>
      <Loaded from={loading}>
        {(it) => (
          <>
            <Facts
              of={{
                Id: <code>{it.templateID}</code>,
                "Used by": it.public
                  ? "Every team"
                  : `Team ${team}. The operator can publish it to all.`,
                Size:
                  it.cpuCount > 0 && `${plural(it.cpuCount, "vCPU")}, ${bytes(it.memoryMB * MIB)}`,
                Changed: <Ago time={it.updatedAt} />,
              }}
            />
            <Tags team={team} template={it} />
            <Section title="Builds">
              <Table
                label="Builds"
                rows={it.builds}
                keyOf={(build) => build.buildID}
                empty={<Empty title="No builds" />}
                columns={{
                  Build: ({ buildID }) =>
                    it.public ? (
                      <code>{buildID.slice(0, 8)}</code>
                    ) : (
                      <BuildLink team={team} id={buildID} />
                    ),
                  Status: (build) => <StatusBadge status={build.status} />,
                  Tags: (build) => <Chips of={build.tags} />,
                  Started: (build) => <Ago time={build.createdAt} />,
                  Actions: ({ tags: [tag] }) =>
                    isOwn &&
                    tag && (
                      <Action does={() => askToTag(team, `${name}:${tag}`)}>
                        <Tag aria-hidden /> Add tag
                      </Action>
                    ),
                }}
              />
            </Section>
          </>
        )}
      </Loaded>
    </>
  );
}

function Tags({ team, template }: { team: string; template: Template }) {
  const name = nameOf(template);
  const askToRemove = (tag: string) =>
    askFirst(`Remove the tag ${tag}?`, "No new sandbox can start from this tag.", "Remove", () =>
      call("DELETE", url("/templates/tags", { team }), { name, tags: [tag] }),
    );
  return (
    <Section title="Tags">
      <Loaded
        from={useApi<TagRow[]>(
          url(`/templates/${template.templateID}/tags`, { team }),
          2 * LIVE_MS,
        )}
      >
        {(tags) => (
          <Table
            label="Tags"
            rows={tags}
            keyOf={(it) => it.tag}
            empty={<Empty title="No tags">A template gets its tags when a build succeeds.</Empty>}
            columns={{
              Tag: (it) => <code>{`${name}:${it.tag}`}</code>,
              Build: (it) => <code>{it.buildID.slice(0, 8)}</code>,
              Assigned: (it) => <Ago time={it.createdAt} />,
              Actions: (it) =>
                !template.public && (
                  <Action quiet label={`Remove the tag ${it.tag}`} does={() => askToRemove(it.tag)}>
                    <Trash2 aria-hidden />
                  </Action>
                ),
            }}
          />
        )}
      </Loaded>
    </Section>
  );
}

function askToTag(team: string, target: string) {
  ask({
    title: `Tag the build of ${target}`,
    verb: "Add",
    body: (
      <Field
        label="Tags"
        name="tags"
        required
        hint="A tag that is on another build moves to this one."
      />
    ),
    async does(answers) {
      const tags = lines(answers("tags").replace(/[,\s]+/g, "\n"));
      await call("POST", url("/templates/tags", { team }), { target, tags });
    },
  });
}

function askToPublish(team: string, template: string) {
  ask({
    title: `Publish ${template}`,
    verb: "Publish",
    body: (
      <>
        <p>
          Every team gets a copy to start sandboxes from, with all the files and variables in it.
        </p>
        <Field
          label="Shared name"
          name="name"
          defaultValue={template}
          required
          hint="It replaces a shared template of that name."
        />
      </>
    ),
    async does(answers) {
      const name = answers("name").trim();
      await call("PUT", `/operator/shared-templates/${segment(name)}`, { team, template });
      return `Published as ${name}.`;
    },
  });
}
