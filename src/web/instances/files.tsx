// Browses an instance's files. Names and content are only ever text here, or a download.
import { useRef } from "react";
import { isUp } from "../../core/states.js";
import { sizeText } from "../../core/texts.js";
import { type PathEntry, PathType } from "../../gen/barista/node/v1alpha1/folders_pb.js";
import { type Instance, InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { useQuery } from "../queries.js";
import { Link, useAddress, withParameters } from "../router.js";
import { rpc, upload, useRights } from "../session.js";
import { counted, idOf, timeText } from "../texts.js";
import { act, ask, notify } from "../ui/actions.js";
import { Button, Empty, Loaded, Table } from "../ui/parts.js";
import { download, Editor, hasDraft, type Place } from "./editor.js";
import { NotRunning } from "./not-running.js";

const MAX_ENTRIES = 2000;

const nameIn = (path: string) => path.slice(path.lastIndexOf("/") + 1);
const isFolder = ({ type }: PathEntry) => type === PathType.DIRECTORY;

export function Files({ instance }: { instance: Instance }) {
  const parts = (useAddress().searchParams.get("path") ?? "").split("/").filter(Boolean);
  const place = { instanceId: idOf(instance), path: `/${parts.join("/")}`, allowStopped: true };
  const isReadable = isUp(instance.state) || instance.state === InstanceState.STOPPED;
  const mayWrite = useRights().mayWrite && isUp(instance.state);
  const found = useRef({ path: "", isFile: false });
  const query = useQuery(place.path, (call) => rpc.statPath(place, call), isReadable);
  if (query.data)
    found.current = { path: place.path, isFile: query.data.exists && !query.data.isDir };
  // An editor stays when its instance falls asleep or its file goes, with what has been typed in it.
  const isEditing = hasDraft(place) || (found.current.path === place.path && found.current.isFile);
  return (
    <>
      <nav className="path" aria-label="Path">
        {["/", ...parts].map((name, n) => {
          const path = `/${parts.slice(0, n).join("/")}`;
          return (
            <Link key={path} href={withParameters({ path })}>
              <bdi>{name}</bdi>
            </Link>
          );
        })}
      </nav>
      {isEditing ? (
        <Editor key={place.path} instance={instance} place={place} />
      ) : isReadable ? (
        <Loaded query={query}>
          {({ exists }) =>
            exists ? (
              <Folder place={place} mayWrite={mayWrite} />
            ) : (
              <Empty>There is nothing at this path.</Empty>
            )
          }
        </Loaded>
      ) : (
        <NotRunning instance={instance} />
      )}
    </>
  );
}

function Folder({ place, mayWrite }: { place: Place; mayWrite: boolean }) {
  const { instanceId } = place;
  const picker = useRef<HTMLInputElement>(null);
  const pathOf = (name: string) => `${place.path.replace(/\/$/, "")}/${name}`;
  const query = useQuery(place.path, async ({ signal }) => {
    const [found, enough] = [[] as PathEntry[], new AbortController()];
    for await (const { entries } of rpc.listDirectory(place, {
      signal: AbortSignal.any([signal, enough.signal]),
    })) {
      found.push(...entries.slice(0, MAX_ENTRIES + 1));
      if (found.length > MAX_ENTRIES) break;
    }
    enough.abort();
    return found.sort(
      (a, b) => Number(isFolder(b)) - Number(isFolder(a)) || a.path.localeCompare(b.path),
    );
  });

  async function send(files: File[]): Promise<void> {
    const run = async () => {
      for (const file of files) await upload(instanceId, pathOf(file.name), file);
      notify(`Uploaded ${counted(files.length, "file")}.`);
    };
    const taken = [];
    for (const { name } of files)
      if ((await rpc.statPath({ instanceId, path: pathOf(name) })).exists) taken.push(name);
    if (taken.length === 0) return run();
    ask({
      title: "Replace files?",
      text: `The present content of ${taken.join(", ")} is lost.`,
      verb: "Replace",
      destroys: true,
      run,
    });
  }
  const askForFolder = () =>
    ask({
      title: "New folder",
      fields: { name: { label: "Name", isRequired: true } },
      verb: "Create",
      run: ({ name }) => rpc.makeDirectory({ instanceId, path: pathOf(name.trim()) }),
    });
  const askToDelete = (entry: PathEntry) =>
    ask({
      title: `Delete this ${isFolder(entry) ? "folder" : "file"}?`,
      text: `This deletes ${entry.path}${isFolder(entry) ? ", with all that is in it" : ""}. It cannot be undone.`,
      verb: "Delete",
      destroys: true,
      run: () => rpc.removePath({ instanceId, path: entry.path, recursive: isFolder(entry) }),
    });

  return (
    <Loaded query={query}>
      {(entries) => (
        <>
          <div className="toolbar">
            <small>
              {entries.length > MAX_ENTRIES
                ? `Only ${MAX_ENTRIES} are shown. Use the terminal for the rest.`
                : counted(entries.length, "item")}
            </small>
            {mayWrite && (
              <div className="buttons">
                <Button onClick={askForFolder}>New folder</Button>
                <Button onClick={() => picker.current?.click()}>Upload</Button>
                <input
                  ref={picker}
                  type="file"
                  multiple
                  hidden
                  onChange={({ target }) => {
                    const files = [...(target.files ?? [])];
                    target.value = "";
                    void act(() => send(files));
                  }}
                />
              </div>
            )}
          </div>
          <Table
            rows={entries.slice(0, MAX_ENTRIES)}
            keyOf={(it) => it.path}
            empty="This folder is empty."
            columns={{
              Name(it) {
                const name = <bdi>{nameIn(it.path) + (isFolder(it) ? "/" : "")}</bdi>;
                // Reading a pipe or a device would take its data, or never end.
                return it.type === PathType.OTHER || it.garbled ? (
                  name
                ) : (
                  <Link href={withParameters({ path: it.path })}>{name}</Link>
                );
              },
              Size: (it) =>
                it.type === PathType.FILE
                  ? sizeText(it.sizeBytes)
                  : it.symlinkTarget && <bdi>→ {it.symlinkTarget}</bdi>,
              Changed: (it) => timeText(it.modifiedAt),
              Actions: (it) =>
                !it.garbled && (
                  <div className="buttons">
                    {it.type === PathType.FILE && (
                      <Button
                        label={`Download ${nameIn(it.path)}`}
                        onClick={() => download({ instanceId, path: it.path })}
                      >
                        Download
                      </Button>
                    )}
                    {mayWrite && (
                      <Button
                        kind="danger"
                        label={`Delete ${nameIn(it.path)}`}
                        onClick={() => askToDelete(it)}
                      >
                        Delete
                      </Button>
                    )}
                  </div>
                ),
            }}
          />
        </>
      )}
    </Loaded>
  );
}
