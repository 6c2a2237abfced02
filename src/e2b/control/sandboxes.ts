import { isUp } from "../../core/states.js";
import { errorBody, header } from "../http.js";
import { idOf } from "../sandbox.js";
import type { Routes } from "./call.js";
import { createOnce, fork } from "./create.js";
import { changeSandbox, connect, getSandbox, kill, pause, setSandboxTimeout } from "./lifecycle.js";
import { listSandboxes, listSnapshots } from "./listings.js";
import { EGRESS_FIELDS, networkFor } from "./network.js";
import { connectionTo, infoOf, snapshotInfo } from "./replies.js";
import * as requests from "./requests.js";
import { createSnapshot } from "./templates.js";

export const SANDBOX_ROUTES: Routes = {
  async "POST /sandboxes"({ adapter, request, body, signal }) {
    const key = header(request, "idempotency-key");
    const sandbox = await createOnce(adapter, await body(requests.CreateBody), key, signal);
    return { status: 201, body: connectionTo(adapter, sandbox) };
  },

  "GET /sandboxes": ({ adapter, query }) => listSandboxes(adapter, query(requests.SandboxQuery)),

  async "GET /sandboxes/ID"({ adapter, id }) {
    return { body: infoOf(adapter, await getSandbox(adapter, id)) };
  },

  async "DELETE /sandboxes/ID"({ adapter, id }) {
    await kill(adapter, idOf(await getSandbox(adapter, id)));
    return {};
  },

  async "POST /sandboxes/ID/connect"({ adapter, id, body }) {
    const { timeout, memory } = await body(requests.ConnectBody);
    return changeSandbox(adapter, id, async (sandbox) => {
      await connect(adapter, sandbox, timeout, memory);
      return { status: isUp(sandbox.state) ? 200 : 201, body: connectionTo(adapter, sandbox) };
    });
  },

  async "POST /sandboxes/ID/pause"({ adapter, id, body }) {
    const { memory } = await body(requests.PauseBody);
    await changeSandbox(adapter, id, (sandbox) => pause(adapter, sandbox, memory));
    return {};
  },

  async "POST /sandboxes/ID/timeout"({ adapter, id, body }) {
    const { timeout } = await body(requests.TimeoutBody);
    await changeSandbox(adapter, id, (sandbox) => setSandboxTimeout(adapter, sandbox, timeout));
    return {};
  },

  async "GET /sandboxes/ID/metrics"({ adapter, id, query }) {
    const { start, end } = query(requests.MetricsQuery);
    const samples = await adapter.metrics.of(await getSandbox(adapter, id));
    // The SDKs round the bounds to seconds, and "until now" was said a moment ago.
    return { body: samples.filter(({ timestampUnix: at }) => start <= at && at - 1 <= end) };
  },

  async "PUT /sandboxes/ID/network"({ adapter, id, body }) {
    const instanceId = idOf(await getSandbox(adapter, id));
    const network = await networkFor(adapter, await body(requests.NetworkBody));
    await adapter.node.updateInstance({
      instanceId,
      network,
      networkMask: { paths: EGRESS_FIELDS },
    });
    return {};
  },

  async "POST /sandboxes/ID/fork"({ adapter, id, body }) {
    const { count, timeout } = await body(requests.ForkBody);
    const parent = await getSandbox(adapter, id);
    const outcomes = (await fork(adapter, parent, count, timeout)).map((it) =>
      it.status === "fulfilled"
        ? { sandbox: connectionTo(adapter, it.value) }
        : { error: errorBody(it.reason) },
    );
    return { status: 201, body: outcomes };
  },

  async "POST /sandboxes/ID/snapshots"({ adapter, id, body }) {
    const asked = await body(requests.SnapshotBody);
    const made = await changeSandbox(adapter, id, () => createSnapshot(adapter, id, asked));
    return { status: 201, body: snapshotInfo(made) };
  },

  "GET /snapshots": ({ adapter, query }) => listSnapshots(adapter, query(requests.SnapshotQuery)),
};
