import { expect, test } from "vitest";
import { isDigest, parseImageSource, withAbsolutePath } from "./image-source.js";

const DIGEST = `sha256:${"ab".repeat(32)}`;

test.each([
  ["python:3.12", "docker.io/library/python:3.12"],
  [" python\r\n", "docker.io/library/python:latest"],
  ["docker://python", "docker.io/library/python:latest"],
  ["docker:dind", "docker.io/library/docker:dind"],
  ["index.docker.io/python", "docker.io/library/python:latest"],
  ["astral/uv:RC_1", "docker.io/astral/uv:RC_1"],
  ["GHCR.io/a/b__c/d--e", "ghcr.io/a/b__c/d--e:latest"],
  ["localhost/app", "localhost/app:latest"],
  ["localhost:5000", "docker.io/library/localhost:5000"],
  ["127.0.0.1:5000/app", "127.0.0.1:5000/app:latest"],
])("%j is the registry image %s", (text, name) => {
  expect(parseImageSource(text)).toMatchObject({ kind: "registry", name });
});

test("a digest is kept apart from the name, and implies no tag", () => {
  expect(parseImageSource(`host:5000/app@${DIGEST}`)).toMatchObject({
    name: "host:5000/app",
    digest: DIGEST,
  });
  expect(parseImageSource(`host:5000/app:v1@${DIGEST}`)).toEqual({
    kind: "registry",
    name: "host:5000/app:v1",
    repository: "host:5000/app",
    registry: "host:5000",
    digest: DIGEST,
  });
});

test.each([
  ["oci:/my images/a:v1", "/my images/a"],
  ["oci-archive:a.tar", "a.tar"],
  ["docker-archive:a.tar:app:v1", "a.tar"],
])("%j is a local image at %j", (name, path) => {
  expect(parseImageSource(name)).toEqual({ kind: "local", name, path });
});

test("an image in Docker's daemon gets the tag that Docker implies", () => {
  expect(parseImageSource("docker-daemon:app")).toEqual({
    kind: "local",
    name: "docker-daemon:docker.io/library/app:latest",
  });
  expect(parseImageSource(`docker-daemon:${DIGEST}`).name).toBe(`docker-daemon:${DIGEST}`);
});

test.each([
  ["", "not valid"],
  ["--help", "not valid"],
  ["a b", "not valid"],
  ["./image", "not valid"],
  ["Python", "lower case"],
  ["python:", "not a valid tag"],
  ["python@sha256:abc", "64 lower-case"],
  [DIGEST, "NAME@DIGEST"],
  ["https://ghcr.io/a/b", "not a URL"],
  ["oci:", "path is missing"],
  ["oci:a\0b", "control character"],
  ["a".repeat(256), "too long"],
])("%j is refused, with the reason", (text, why) => {
  expect(() => parseImageSource(text)).toThrow(why);
});

test("only a whole SHA-256 digest is a digest", () => {
  expect(isDigest(DIGEST)).toBe(true);
  expect([DIGEST.slice(0, -1), `${DIGEST}/..`, DIGEST.toUpperCase()].filter(isDigest)).toEqual([]);
});

test.each([
  ["oci:../images:v1", "oci:/home/images:v1"],
  ["docker-archive:a.tar:app:v1", "docker-archive:/home/me/a.tar:app:v1"],
  ["oci-archive:/srv/a.tar", "oci-archive:/srv/a.tar"],
  ["docker-daemon:app", "docker-daemon:app"],
  ["python:3.12", "python:3.12"],
])("a client in /home/me sends %s as %s", (text, sent) => {
  expect(withAbsolutePath(text, "/home/me")).toBe(sent);
});

test("a working folder with a colon is refused, since the rest would be read as a tag", () => {
  expect(() => withAbsolutePath("oci:images", "/a:b")).toThrow("/a:b/images");
});
