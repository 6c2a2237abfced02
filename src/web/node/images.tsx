import { perform } from "../../client/operations.js";
import { sizeText } from "../../core/texts.js";
import { askToRun } from "../instances/forms.js";
import { useQuery } from "../queries.js";
import { connection, rpc, useRights } from "../session.js";
import { Store, useStore } from "../store.js";
import { counted } from "../texts.js";
import { act, ask } from "../ui/actions.js";
import { Button, Card, Loaded, Output, Page, Table } from "../ui/parts.js";
import { Addition, Removal } from "./buttons.js";

const MAX_LOG_LENGTH = 200_000;

/** It goes on while other views are open. */
const lastBuild = new Store({
  dockerfile: "FROM python:3.13-slim\nRUN pip install pytest\n",
  name: "",
  log: "",
});

async function build(dockerfile: string, name: string): Promise<void> {
  const decoder = new TextDecoder();
  const print = (text: string) =>
    lastBuild.set({ ...lastBuild.value, log: (lastBuild.value.log + text).slice(-MAX_LOG_LENGTH) });
  lastBuild.set({ dockerfile, name, log: "Building…\n" });
  try {
    for await (const { event } of rpc.buildImage({ dockerfile, name })) {
      if (event.case === "step") print(`${event.value.text}\n`);
      if (event.case === "output") print(decoder.decode(event.value, { stream: true }));
      if (event.case === "cached") print("(from the cache)\n");
      if (event.case === "warning") print(`Warning: ${event.value}\n`);
      if (event.case === "image") print(`Built ${event.value.digest}\n`);
    }
  } catch (error) {
    print("The build has failed.\n");
    throw error;
  }
}

const askToBuild = () =>
  ask({
    title: "Build an image",
    text: "The build ends if you close the page. To copy files in, use “barista build”.",
    fields: {
      name: { label: "Name", isRequired: true, initial: lastBuild.value.name },
      dockerfile: {
        label: "Dockerfile",
        type: "textarea",
        isRequired: true,
        initial: lastBuild.value.dockerfile,
      },
    },
    verb: "Build",
    run: async ({ name, dockerfile }) => void act(() => build(dockerfile, name.trim())),
  });

const askToPull = () =>
  ask({
    title: "Pull an image",
    fields: { image: { label: "Image", hint: "Such as node:22.", isRequired: true } },
    verb: "Pull",
    run: ({ image }) => perform(connection, "pullImage", { image: image.trim() }),
  });

export function Images() {
  const { mayWrite } = useRights();
  const { log, name } = useStore(lastBuild);
  const actions = (
    <>
      {mayWrite && <Button onClick={askToBuild}>Build</Button>}
      <Addition onClick={askToPull}>Pull</Addition>
    </>
  );
  return (
    <Page title="Images" actions={actions}>
      <Loaded query={useQuery("images", (call) => rpc.listImages({}, call))}>
        {({ images }) => (
          <Table
            rows={images}
            keyOf={(it) => it.digest}
            empty="There are no images yet. Pull one, or build one from a Dockerfile."
            columns={{
              Names: (it) => it.names.join(", ") || "no name",
              Digest: (it) => <code>{it.digest.slice(7, 19)}</code>,
              Size: (it) => sizeText(it.sizeBytes),
              "Used by": (it) => counted(it.instanceIds.length, "instance"),
              Actions: ({ names: [first], digest }) => (
                <div className="buttons">
                  {mayWrite && first && (
                    <Button label={`Run ${first}`} onClick={() => askToRun(first)}>
                      Run
                    </Button>
                  )}
                  <Removal
                    what={first ?? digest.slice(7, 19)}
                    loss="This removes the image from the node. One that was built here and never pushed cannot be pulled again."
                    run={() => perform(connection, "removeImage", { image: digest })}
                  />
                </div>
              ),
            }}
          />
        )}
      </Loaded>
      {log && (
        <Card title={`The build of ${name}`}>
          <Output label="Build" text={log} />
        </Card>
      )}
    </Page>
  );
}
