import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import {
  PortAccess,
  PortChangeSchema,
  PublishedPortSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { changePorts } from "./published-ports.js";

const { PRIVATE, PUBLIC } = PortAccess;

const changed = (earlier: object[], ...changes: object[]) =>
  changePorts(
    earlier.map((it) => create(PublishedPortSchema, it)),
    changes.map((it) => create(PortChangeSchema, it)),
  );

test("a change leaves the ports and the settings that it does not name", () => {
  const closed = { port: 80, access: PRIVATE, neverWakes: true };
  expect(changed([closed], { port: 80 }, { port: 81 })).toMatchObject([closed, { access: 0 }]);
  expect(changed([closed], { port: 80, access: PUBLIC })).toMatchObject([
    { access: PUBLIC, neverWakes: true },
  ]);
  expect(changed([closed], { port: 80, neverWakes: false })).toMatchObject([
    { access: PRIVATE, neverWakes: false },
  ]);
  expect(changed([closed, { port: 81 }], { port: 81, unpublish: true })).toMatchObject([closed]);
});

test("a port that the entry for every port has served keeps that entry's settings", () => {
  const every = { port: 0, access: PRIVATE, neverWakes: true };
  expect(changed([every], { port: 80 })).toMatchObject([every, { ...every, port: 80 }]);
  expect(() => changed([every, { port: 80 }], { port: 80, unpublish: true })).toThrow(
    "Every port is published",
  );
  expect(changed([every], { port: 0, unpublish: true })).toEqual([]);
});

test("a change is checked like any port", () => {
  expect(() => changed([], { port: 70_000 })).toThrow("not a port");
});
