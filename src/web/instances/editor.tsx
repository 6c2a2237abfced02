import { useEffect, useState } from "react";
import { type Instance, InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Query } from "../queries.js";
import { rpc, startDownload, upload, useRights } from "../session.js";
import { act, ask, notify } from "../ui/actions.js";
import { Button, Empty, Loaded } from "../ui/parts.js";
import { resume } from "./verbs.js";

const MAX_BYTES = 1 << 20;

export interface Place {
  instanceId: string;
  path: string;
}

/** What has been typed and not saved, by instance and path. It outlasts a change of view. */
const drafts = new Map<string, { base: string; text: string }>();
addEventListener("beforeunload", (event) => drafts.size > 0 && event.preventDefault());

export const hasDraft = ({ instanceId, path }: Place) => drafts.has(`${instanceId} ${path}`);

export const download = (place: Place) => act(() => startDownload(place));

/** Gives null for a file that a text box would not give back as it was. */
async function readText(place: Place): Promise<string | null> {
  const chunks = [];
  for await (const { data } of rpc.readFile({
    ...place,
    allowStopped: true,
    limit: BigInt(MAX_BYTES + 1),
  }))
    chunks.push(data.slice());
  const bytes = await new Blob(chunks).arrayBuffer();
  const text = new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
  const hasMixedEndings = text.includes("\r") && /\r(?!\n)|(?<!\r)\n/.test(text);
  return bytes.byteLength > MAX_BYTES || hasMixedEndings || /[\0\uFFFD]/.test(text) ? null : text;
}

export function Editor({
  instance,
  place: { instanceId, path },
}: {
  instance: Instance;
  place: Place;
}) {
  const { mayWrite } = useRights();
  const [place, key] = [{ instanceId, path }, `${instanceId} ${path}`];
  const [query, setQuery] = useState<Query<string | null>>({});
  const [draft, setDraft] = useState(drafts.get(key));
  useEffect(() => {
    readText({ instanceId, path }).then(
      (data) => setQuery({ data }),
      (error) => setQuery({ error }),
    );
  }, [instanceId, path]);

  function keep(next: typeof draft): void {
    if (next) drafts.set(key, next);
    else drafts.delete(key);
    setDraft(next);
  }

  const askToDiscard = () =>
    ask({
      title: "Discard your changes?",
      text: "What you have typed since the last save is lost.",
      verb: "Discard",
      destroys: true,
      run: async () => keep(undefined),
    });

  async function save({ base, text }: NonNullable<typeof draft>): Promise<void> {
    const data = base.includes("\r\n") ? text.replaceAll("\n", "\r\n") : text;
    const run = async () => {
      await upload(instanceId, path, data);
      setQuery({ data });
      if (drafts.get(key)?.text === text) keep(undefined);
      else keep({ base: data, text: drafts.get(key)?.text ?? text });
      notify("Saved.");
    };
    if (instance.state === InstanceState.PAUSED) await resume(instanceId);
    if ((await rpc.statPath(place)).exists && (await readText(place)) === base) return run();
    const warning =
      "The file has changed since you opened it, and that change is lost if you save.";
    ask({ title: "Replace the file?", text: warning, verb: "Replace", destroys: true, run });
  }

  return (
    <>
      <div className="toolbar">
        <small role="status">{draft ? "Not saved" : ""}</small>
        <div className="buttons">
          <Button onClick={() => download(place)}>Download</Button>
          {draft && <Button onClick={askToDiscard}>Discard</Button>}
          {mayWrite && (
            <Button
              kind="primary"
              disabled={!draft}
              onClick={() => draft && act(() => save(draft))}
            >
              Save
            </Button>
          )}
        </div>
      </div>
      <Loaded query={draft ? { data: draft.base } : query}>
        {(base) =>
          base === null ? (
            <Empty>
              This is not UTF-8 text of up to 1 MiB with one kind of line ending. Download it
              instead.
            </Empty>
          ) : (
            <textarea
              className="editor"
              aria-label="Content"
              spellCheck={false}
              readOnly={!mayWrite}
              value={draft?.text ?? base.replaceAll("\r\n", "\n")}
              onChange={({ target }) => keep({ base, text: target.value })}
            />
          )
        }
      </Loaded>
    </>
  );
}
