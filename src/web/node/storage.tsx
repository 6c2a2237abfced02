// What outlives instances: templates and volumes.
import { perform } from "../../client/operations.js";
import { withoutDigest } from "../../core/texts.js";
import { askToFork } from "../instances/forms.js";
import { useQuery } from "../queries.js";
import { connection, isOwn, rpc, useRights } from "../session.js";
import { counted, mibText, numberIn, timeText } from "../texts.js";
import { ask } from "../ui/actions.js";
import { Button, Loaded, Page, Table } from "../ui/parts.js";
import { Addition, Removal } from "./buttons.js";

const askForTemplate = () =>
  ask({
    title: "New template",
    fields: {
      name: { label: "Name", isRequired: true },
      source: { label: "Instance or snapshot", hint: "Its name or id.", isRequired: true },
    },
    verb: "Create",
    run: ({ name, source }) =>
      perform(connection, "createTemplate", { name: name.trim(), source: source.trim() }),
  });

export function Templates() {
  const { mayWrite } = useRights();
  return (
    <Page title="Templates" actions={<Addition onClick={askForTemplate}>New template</Addition>}>
      <Loaded query={useQuery("templates", (call) => rpc.listTemplates({}, call))}>
        {({ templates }) => (
          <Table
            rows={templates}
            keyOf={(it) => `${it.project}/${it.name}`}
            empty="There are no templates yet. A template starts instances that are warm already."
            columns={{
              Name: (it) => it.name,
              Project: (it) => it.project,
              Image: (it) => withoutDigest(it.image?.image),
              Memory: (it) => mibText(it.resources?.memMib),
              Created: (it) => timeText(it.createdAt),
              Actions: ({ name, project }) =>
                isOwn(project) && (
                  <div className="buttons">
                    {mayWrite && (
                      <Button
                        label={`Run ${name}`}
                        onClick={() =>
                          askToFork({ sourceSnapshotId: name }, `the template ${name}`)
                        }
                      >
                        Run
                      </Button>
                    )}
                    <Removal
                      what={`the template ${name}`}
                      loss="No further instance can start from it. Those that have go on."
                      run={() => perform(connection, "deleteTemplate", { name })}
                    />
                  </div>
                ),
            }}
          />
        )}
      </Loaded>
    </Page>
  );
}

const askForVolume = () =>
  ask({
    title: "New volume",
    fields: {
      name: { label: "Name", isRequired: true },
      size: { label: "Size in MiB", hint: "Empty takes the node's default." },
    },
    verb: "Create",
    run: async ({ name, size }) =>
      perform(connection, "createVolume", { name: name.trim(), sizeMib: BigInt(numberIn(size)) }),
  });

export function Volumes() {
  return (
    <Page title="Volumes" actions={<Addition onClick={askForVolume}>New volume</Addition>}>
      <Loaded query={useQuery("volumes", (call) => rpc.listVolumes({}, call))}>
        {({ volumes }) => (
          <Table
            rows={volumes}
            keyOf={(it) => `${it.project}/${it.name}`}
            empty="There are no volumes yet. A volume keeps files when its instances are gone."
            columns={{
              Name: (it) => it.name,
              Project: (it) => it.project,
              Size: (it) => mibText(it.sizeMib),
              "Mounted by": (it) => counted(it.instanceIds.length, "instance"),
              Created: (it) => timeText(it.createdAt),
              Actions: ({ name, project }) =>
                isOwn(project) && (
                  <Removal
                    what={`the volume ${name}`}
                    loss="All of its files are deleted. It cannot be undone."
                    run={() => perform(connection, "deleteVolume", { name })}
                  />
                ),
            }}
          />
        )}
      </Loaded>
    </Page>
  );
}
