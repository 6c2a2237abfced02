import { expect, test } from "vitest";
import { resolveUser } from "./users.js";

const passwd =
  "root:x:0:0::/root:/bin/sh\n#old:x:7:7::/old:\nbroken\r\napp:x:1000:100::/home/app\r\n";
const group = "wheel:x:10:root\nusers:x:100:app\nstaff:x:50:other,app\r\napps:x:51:apps\n";

test.each([
  ["", 0, [0, 10], "/root"],
  ["app", 1000, [100, 50], "/home/app"],
  ["1000", 1000, [100, 50], "/home/app"],
  ["app:", 1000, [100, 50], "/home/app"],
  ["app:staff", 1000, [50], "/home/app"],
  [":77", 0, [77], "/root"],
  ["7", 7, [0], "/"],
  ["7:8", 7, [8], "/"],
])("resolves %j as Docker does", (spec, uid, groups, home) => {
  expect(resolveUser(spec, passwd, group)).toEqual({ uid, gid: groups[0], groups, home });
});

test("an image with no accounts still has a root", () => {
  expect(resolveUser("root:root", "", "")).toEqual({ uid: 0, gid: 0, groups: [0], home: "/" });
});

test.each([
  ["nobody", 'no user "nobody"'],
  ["app:nogroup", 'no group "nogroup"'],
  ["-1", 'no user "-1"'],
  ["4294967295", 'no user "4294967295"'],
])("refuses %j", (spec, message) => {
  expect(() => resolveUser(spec, passwd, group)).toThrow(message);
});
