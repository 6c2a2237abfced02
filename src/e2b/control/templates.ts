// What E2B calls a snapshot is one of the node's templates with a label. What it calls a template is
// any of the node's templates, or an image.

import { Code } from "@connectrpc/connect";
import { listSnapshots } from "../../client/lists.js";
import { perform } from "../../client/operations.js";
import { notFound } from "../../core/errors.js";
import { isUlid, newId } from "../../core/ids.js";
import { isLocalForm, parseImageSource } from "../../core/image-source.js";
import { RECIPES } from "../../core/recipes.js";
import { fromConnectError } from "../../core/wire-errors.js";
import {
  ErrorReason,
  type OciImageRef,
  type Template,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "../adapter.js";
import { findTemplate, splitName, tagsOf } from "../builds/names.js";
import { ignoring, refusal } from "../errors.js";

const SNAPSHOT_LABEL = "e2b.snapshot";

/** Whether the template was made through this API, which may then list, replace and delete it. */
export function isSnapshot(template: Template | undefined): boolean {
  return template?.labels[SNAPSHOT_LABEL] === "true";
}

/** Gives the name as it is stored. An older snapshot loses it, and is deleted. */
export function createSnapshot(
  adapter: Adapter,
  sandboxId: string,
  { name: given = newId(), memory }: { name?: string; memory: boolean },
): Promise<string> {
  const name = given.trim().toLowerCase();
  return adapter.turns.take(`snapshot ${name}`, async () => {
    const namesake = await findTemplate(adapter, name);
    if (namesake ? !isSnapshot(namesake) : await isOtherSource(adapter, name)) {
      const message = `"${name}" names a template, a snapshot or an instance of the node's, which this API cannot replace. Choose another name.`;
      throw refusal(Code.AlreadyExists, message);
    }
    const labels = { [SNAPSHOT_LABEL]: "true" };
    const request = { name, source: sandboxId, labels, replace: !!namesake, diskOnly: !memory };
    await perform(adapter.connection, "createTemplate", request);
    return name;
  });
}

/** Whether a template of this name would make the operator's "barista fork NAME" ambiguous. */
async function isOtherSource({ connection, node }: Adapter, name: string): Promise<boolean> {
  if (!name || isUlid(name)) return false;
  if (await node.getInstance({ instanceId: name }).catch(ignoring(Code.NotFound))) return true;
  return (await listSnapshots(connection, undefined)).some((it) => it.name === name);
}

export async function deleteSnapshot(adapter: Adapter, name: string): Promise<void> {
  if (!isSnapshot(await findTemplate(adapter, name))) throw noSnapshot(name);
  await perform(adapter.connection, "deleteTemplate", { name });
}

/** Finds the image on the node, or else pulls it. */
export async function resolveImage(adapter: Adapter, id: string): Promise<OciImageRef | undefined> {
  if (isLocalForm(id)) {
    const message = `"${id}" is on the node's own host, which this API does not reach. Run "barista pull ${id} --as NAME" there, and use that name.`;
    throw refusal(Code.PermissionDenied, message);
  }
  // Asking a registry for these would tell it a snapshot's id, or run a stranger's image as the default.
  if (isUlid(id)) throw noSnapshot(id);
  if (RECIPES.includes(id) && !(await hasImage(adapter, id))) throw noTemplate(id);
  const built = splitName(id)?.name;
  if (built && (await tagsOf(adapter, built)).length > 0 && !(await hasImage(adapter, id)))
    throw notFound(`The template "${built}" has no such tag. Template.getTags() lists them.`);
  try {
    const request = { image: id, ifMissing: true };
    return (await perform(adapter.connection, "pullImage", request)).image;
  } catch (caught) {
    const { reason, message } = fromConnectError(caught);
    throw reason === ErrorReason.TEMPLATE_NOT_FOUND ? noTemplate(id, message) : caught;
  }
}

export async function hasImage({ node }: Adapter, id: string): Promise<boolean> {
  const { images } = await node.listImages({});
  const name = isLocalForm(id) ? "" : parseImageSource(id).name;
  return images.some(({ names }) => names.includes(name));
}

function noSnapshot(name: string): Error {
  return notFound(`There is no snapshot "${name}". It may have been deleted.`);
}

function noTemplate(id: string, cause = ""): Error {
  const command = RECIPES.includes(id) ? `build --recipe ${id}` : `pull IMAGE --as ${id}`;
  return notFound(
    `There is no template "${id}". Make one on the node with "barista ${command}", or give a snapshot that name. ${cause}`.trim(),
  );
}
