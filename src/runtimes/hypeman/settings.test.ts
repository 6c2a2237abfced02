import { expect, test } from "vitest";
import { readSettings } from "./settings.js";

const CLEAN = { url: "http://127.0.0.1:9", apiKey: "a.b.c", hypervisor: "cloud-hypervisor" };

test.each([
  ["http://127.0.0.1:9", "a.b.c", "cloud-hypervisor"],
  ["127.0.0.1:9", "Bearer a.b.c", "Cloud Hypervisor"],
  ['"HTTP://127.0.0.1:9/"\r', "\uFEFF'a.b.c'\r\n", " cloud_hypervisor "],
])("settings as people type them are read alike: case %#", (url, key, hypervisor) => {
  expect(readSettings({ HYPEMAN_BASE_URL: url, HYPEMAN_API_KEY: key }, hypervisor)).toEqual(CLEAN);
});

test.each([
  [{ HYPEMAN_API_KEY: " " }, undefined, "HYPEMAN_API_KEY is not set"],
  [{ HYPEMAN_API_KEY: "two\nlines" }, undefined, "the token alone"],
  [{ HYPEMAN_BASE_URL: "unix:///run/hypeman" }, undefined, "plain HTTP address"],
  [{ HYPEMAN_BASE_URL: "http://me:secret@127.0.0.1" }, undefined, "plain HTTP address"],
  [{}, "xen", "firecracker, cloud-hypervisor"],
])("a wrong setting is named: case %#", (env, hypervisor, cause) => {
  expect(() => readSettings({ HYPEMAN_API_KEY: "key", ...env }, hypervisor)).toThrow(cause);
});
