// Real clients, as Debian and Node.js ship them, with no proxy setting.
import { execFileSync } from "node:child_process";
import { realpathSync } from "node:fs";
import { dirname } from "node:path";
import { expect, test } from "vitest";
import { findProgram } from "../../src/host/programs.js";
import { debianImage } from "../support/debian-image.js";
import { SYSTEM_PYTHON } from "../support/images.js";
import { nodeOnInternet } from "./guests.js";

const VALUE = "a-value-that-never-enters";
/** A repository, and a package for each of pip, npm and apt. */
const PUBLISH = String.raw`
  echo hello >hello
  git init -q work; git -C work -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m hello
  git clone -q --bare work private.git; git -C private.git update-server-info

  mkdir -p hello-1.0.dist-info simple/hello
  printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1.0\n' >hello-1.0.dist-info/METADATA
  printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >hello-1.0.dist-info/WHEEL
  ${SYSTEM_PYTHON} -m zipfile -c simple/hello/hello-1.0-py3-none-any.whl hello-1.0.dist-info
  echo '<!DOCTYPE html><a href="hello-1.0-py3-none-any.whl">hello</a>' >simple/hello/index.html

  mkdir package npm; echo '{"name":"hello","version":"1.0.0"}' >package/package.json; tar -czf npm/hello.tgz package
  echo '{"name":"hello","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"hello","version":"1.0.0",
    "dist":{"tarball":"https://files.test/npm/hello.tgz"}}}}' >npm/hello

  mkdir -p deb/DEBIAN apt; chmod 755 deb/DEBIAN
  printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: Barista\nDescription: hello\n' >deb/DEBIAN/control
  dpkg-deb --build deb apt/hello.deb
  { cat deb/DEBIAN/control; echo Filename: ./hello.deb; echo Size: $(wc -c <apt/hello.deb)
    echo SHA256: $(sha256sum <apt/hello.deb | cut -c1-64); } >apt/Packages`;

/** Each gets something named hello from $HOST, and logs in with $KEY. */
const CLIENTS = {
  curl: "curl -sS -u me:$KEY https://$HOST/hello",
  git: "git clone -q https://me:$KEY@$HOST/private.git . && git log --format=%s",
  pip: "pip download -q --retries 0 --no-cache-dir -i https://me:$KEY@$HOST/simple hello && ls",
  npm: `node /npm/bin/npm-cli.js pack --cache /cache.$HOST --fetch-retries 0 --no-update-notifier \
    --registry https://$HOST/npm/ --//$HOST/npm/:_auth=$(printf me:$KEY | base64 -w0) hello`,
  apt: `echo "deb [trusted=yes] https://me:$KEY@$HOST/apt ./" >/etc/apt/sources.list &&
    apt-get -qq --error-on=any -o Acquire::Retries=0 update && apt-get -qq download hello && ls`,
  "Node.js": `node -e 'const { HOST, KEY } = process.env;
    fetch("https://" + HOST + "/hello", { headers: { authorization: "Basic " + btoa("me:" + KEY) } })
      .then((it) => it.text()).then(console.log)'`,
  // Python 3.13 sets the strict flag itself.
  Python: `python3 -c 'import base64, os, ssl, urllib.request as web
tls = ssl.create_default_context(); tls.verify_flags |= ssl.VERIFY_X509_STRICT
login = b"Basic " + base64.b64encode(b"me:" + os.environb[b"KEY"])
print(web.urlopen(web.Request("https://%s/hello" % os.environ["HOST"], headers={"authorization": login}), context=tls).read())'`,
};

const { internet, barista, run } = await nodeOnInternet();
execFileSync("sh", ["-ec", PUBLISH], { cwd: internet.dir, stdio: "pipe" });
await barista.secrets.set("KEY", VALUE, { domains: ["api.test"] });
const rules = { allowDomains: ["api.test", "files.test"], secrets: ["KEY"], memMib: 1024 };
const box = await run(rules, debianImage());
// Debian's npm comes in several hundred packages, so this is the one that runs the tests.
const npm = dirname(dirname(realpathSync(await findProgram("npm"))));
const input = execFileSync("tar", ["-cC", npm, "--exclude=docs", "."], { maxBuffer: 1 << 28 });
await box.exec("mkdir /npm && tar -xC /npm", { input });

test.each(Object.entries(CLIENTS))("%s", async (_, line) => {
  const from = (HOST: string) =>
    box.exec(`cd $(mktemp -d) && chmod 777 . && ${line}`, { env: { HOST } });
  const loginsAt = (host: string) =>
    internet.requests.flatMap(({ headers }) =>
      headers.host === host && headers.authorization ? atob(headers.authorization.slice(6)) : [],
    );
  internet.requests.length = 0;
  const hello = { exitCode: 0, stdout: expect.stringContaining("hello") };
  expect(await from("files.test")).toMatchObject(hello);
  expect(await from("api.test")).toMatchObject(hello);
  expect((await from("other.test")).exitCode).not.toBe(0);
  expect(loginsAt("api.test")).toContain(`me:${VALUE}`);
  expect(loginsAt("files.test").join()).not.toContain(VALUE);
  expect(internet.lookups).not.toContain("other.test");
});
