import { appendFile, cp, mkdtemp, rm } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox } from "e2b";
import { afterAll, afterEach, expect, test } from "vitest";
import { sharedLibrariesOf } from "../../src/host/libraries.js";
import { makeImage } from "../../src/images/make-image.js";
import { eventually } from "../support/driver.js";
import { addBusybox, busyboxImage } from "../support/images.js";
import { startRegistry } from "../support/registry.js";
import { e2bNode, failure, sh } from "./support.js";

const { node, addTemplate } = await e2bNode({ hasBase: false });
const layout = await mkdtemp("/var/tmp/barista-test-image-");
afterEach(() => node.destroyAll());
afterAll(() => rm(layout, { recursive: true }));

async function addBashAndUser(rootfs: string) {
  await addBusybox(rootfs);
  const { loader, libraries } = await sharedLibrariesOf("/bin/bash");
  for (const path of ["/bin/bash", loader, ...libraries]) {
    await cp(path, join(rootfs, path), { dereference: true });
  }
  await appendFile(join(rootfs, "etc/passwd"), "user:x:1001:1001::/tmp:/bin/bash\n");
}

test("without a base, the error says how to make one", async () => {
  expect(await failure(Sandbox.create())).toMatch(/404: .*"barista build --recipe base"/);
});

test("a template may be a registry reference, and not a path on the host", async () => {
  const registry = await startRegistry();
  try {
    const { image } = await registry.push(await busyboxImage(), "tools:1");
    expect(await sh(await Sandbox.create(image), "echo $E2B_TEMPLATE_ID")).toBe(image);
    expect(await failure(Sandbox.create(`${registry.address}/none`))).toMatch(
      /404: There is no template/,
    );
  } finally {
    await registry.stop();
  }
  expect(await failure(Sandbox.create(await busyboxImage()))).toMatch(/403: .*--as NAME/);
  expect(await failure(Sandbox.create("Not An Image"))).toMatch(/400: .*not an image/);
});

test("an image's command runs and may end, and its bash and its `user` are used", async () => {
  const cmd = ["touch", "/tmp/ran"];
  await addTemplate("full", await makeImage(layout, "full", addBashAndUser, { cmd }));
  const sandbox = await Sandbox.create("full");
  await eventually(() => sandbox.files.exists("ran"));
  expect(await sh(sandbox, "[[ -n $BASH_VERSION ]] && echo $USER $PWD")).toBe("user /tmp");
  // A resume looks anew at whether the workload has ended.
  await sandbox.pause();
  await sandbox.connect();
  await sandbox.files.write("mine", "");
  expect(await sh(sandbox, "sleep 1; stat -c %U mine")).toBe("user");
});

test("an image needs no command, and the user that it names is the default", async () => {
  await addTemplate("bare", await makeImage(layout, "bare", addBashAndUser, { user: "app" }));
  expect(await sh(await Sandbox.create("bare"), "id -un")).toBe("app");
});
