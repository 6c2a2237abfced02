// All instances, kept current by the node's events.
import { listInstances } from "../client/lists.js";
import { EXISTING_STATES } from "../core/states.js";
import { type Instance, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { actionsDone, pause, type Query, useRepeated } from "./queries.js";
import { connection, rpc } from "./session.js";
import { Store } from "./store.js";
import { idOf } from "./texts.js";

const TICK_MS = 150;
const PAGE_SIZE = 1000;
const MAX_SINGLE_READS = 50;

export const instances = new Store<Query<Map<string, Instance>>>({});
export const isConnected = new Store(true);

export function useLiveInstances(): void {
  useRepeated("", 1000, async (signal) => {
    const ended = new AbortController();
    await follow(AbortSignal.any([signal, ended.signal])).catch((error) => {
      if (signal.aborted) return;
      isConnected.set(false);
      if (!instances.value.data) instances.set({ error });
    });
    ended.abort();
  });
}

/** One loop does all of the reading, so that no older answer can replace a newer one. */
async function follow(signal: AbortSignal): Promise<void> {
  const changed = new Set<string>();
  const subscribed = Promise.withResolvers<unknown>();
  const watching = (async () => {
    for await (const { instanceId } of rpc.watchEvents(
      {},
      { signal, onHeader: subscribed.resolve },
    ))
      if (instanceId) changed.add(instanceId);
    throw new Error("The node has ended the connection.");
  })();
  await Promise.race([watching, subscribed.promise]);

  for (let [listAtMs, actions] = [0, 0]; ; await Promise.race([watching, pause(TICK_MS)])) {
    const ids = [...changed];
    changed.clear();
    const beganMs = Date.now();
    if (beganMs >= listAtMs || ids.length > MAX_SINGLE_READS || actions !== actionsDone.value) {
      actions = actionsDone.value;
      const all = await listInstances(
        connection,
        { states: EXISTING_STATES },
        { signal, pageSize: PAGE_SIZE },
      );
      instances.set({ data: new Map(all.map((it) => [idOf(it), it])) });
      // A new name, or another node's change, has no event here. A long list is read less often.
      listAtMs = Date.now() + Math.max(5000, 20 * (Date.now() - beganMs));
      isConnected.set(true);
    } else if (ids.length > 0) {
      const data = new Map(instances.value.data);
      for (const it of await Promise.all(
        ids.map((instanceId) => rpc.getInstance({ instanceId }, { signal })),
      )) {
        if (it.state === InstanceState.DESTROYED) data.delete(idOf(it));
        else data.set(idOf(it), it);
      }
      instances.set({ data });
    }
  }
}
