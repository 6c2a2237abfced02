// E2B's volumes are the project's, and their names are their ids.
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { z } from "zod";
import { perform } from "../../client/operations.js";
import { required } from "../../core/required.js";
import type { Adapter } from "../adapter.js";
import type { Call, Routes } from "./call.js";

const CreateBody = z.strictObject({ name: z.string().min(1) });

export const VOLUME_ROUTES: Routes = {
  async "POST /volumes"(call) {
    const { name } = await call.body(CreateBody);
    await perform(call.adapter.connection, "createVolume", { name });
    return { status: 201, body: await accessTo(call, name) };
  },

  async "GET /volumes"({ adapter }) {
    const { volumes } = await adapter.node.listVolumes({});
    return { body: volumes.map(({ name }) => ({ volumeID: name, name })) };
  },

  "GET /volumes/ID": async (call) => ({ body: await accessTo(call, call.id) }),

  async "DELETE /volumes/ID"({ adapter, id }) {
    await perform(adapter.connection, "deleteVolume", { name: id });
    return {};
  },
};

/** `stamp` tells the volume from an earlier one of its name. */
export async function getVolume({ node }: Adapter, given: string) {
  const { name, createdAt } = required(
    (await node.listVolumes({ name: given || " " })).volumes[0],
    "the volume",
  );
  return { name, stamp: createdAt ? timestampMs(createdAt) : 0 };
}

async function accessTo({ adapter, key }: Call, given: string) {
  const { name, stamp } = await getVolume(adapter, given);
  const token = adapter.tickets.seal({ key, stamp, path: `/volumecontent/${name}/` });
  return { volumeID: name, name, token, domain: adapter.endpoints.origin.host };
}
