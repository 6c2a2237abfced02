import { expect, test } from "vitest";
import { formatAddress, parseAddress } from "./address.js";

test.each([
  ["/run/barista/node.sock", { path: "/run/barista/node.sock" }],
  ["./a:1", { path: "./a:1" }],
  ["unix:node.sock", { path: "node.sock" }],
  ["unix:///run/a.sock", { path: "/run/a.sock" }],
  ["127.0.0.1:7070\r\n", { host: "127.0.0.1", port: 7070 }],
  ["localhost:0", { host: "localhost", port: 0 }],
  ["HTTP://localhost:7070/", { host: "localhost", port: 7070, scheme: "http" }],
  ["https://[::1]:1", { host: "::1", port: 1, scheme: "https" }],
  ["[::1]:7070", { host: "::1", port: 7070 }],
])("%j is an address", (text, address) => {
  expect(parseAddress(text)).toEqual(address);
});

test.each(["", "7070", "localhost", "::1:7070", "a:65536", "a:-1", "ftp://a:1", "http://a:1/b"])(
  "%j is refused, with the forms that would do",
  (text) => {
    expect(() => parseAddress(text)).toThrow(/is not an address.*HOST:PORT/);
  },
);

test("a socket path that the kernel would cut short is refused", () => {
  expect(() => parseAddress(`/${"é".repeat(54)}`)).toThrow(/107 bytes/);
});

test.each(["/run/a.sock", "./a.sock", "localhost:1", "[::1]:1"])(
  "%s is written as read",
  (text) => {
    expect(formatAddress(parseAddress(text))).toBe(text);
  },
);
