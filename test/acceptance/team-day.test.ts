// A team's day, through the command line alone.
import { readdirSync } from "node:fs";
import { cp, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, expect, onTestFinished, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { folderWith } from "../builds/context.js";
import { cliFor, Launched, launch } from "../cli/cli.js";
import { startInternet } from "../egress/internet.js";
import { nodeForFile } from "../support/fixtures.js";
import { addProgram, pythonImage } from "../support/images.js";

const internet = await startInternet();
afterAll(internet.close);
const node = await nodeForFile(internet.nodeSettings);
const { barista, attempt, json, env } = cliFor(node.socket);

const VERSION = readdirSync("/usr/lib/postgresql").sort().at(-1);
const POSTGRES = `/usr/lib/postgresql/${VERSION}`;

/** Puts the host's PostgreSQL on the mirror, as one package. */
async function publishPostgres() {
  const root = await folderWith(node.dir, {});
  for (const program of ["initdb", "postgres", "pg_isready"])
    await addProgram(root, `${POSTGRES}/bin/${program}`);
  const needs = ["plpgsql", "dict_snowball"].map((name) => `${POSTGRES}/lib/${name}.so`);
  for (const path of [...needs, `/usr/share/postgresql/${VERSION}`, "/usr/share/zoneinfo/UTC"])
    await cp(path, join(root, path), { recursive: true, dereference: true });
  await run("tar", ["-cf", join(internet.dir, "postgres.tar"), "-C", root, ...readdirSync(root)]);
}

const DOCKERFILE = `FROM python-base
ENV PATH=${POSTGRES}/bin:$PATH PGDATA=/home/app/data
RUN wget -qO- http://mirror.test/postgres.tar | tar -xC / && su app -c "${POSTGRES}/bin/initdb --no-sync --auth=trust"
USER app
WORKDIR /home/app
COPY --chown=app main.py .
CMD ["postgres", "-k", "/tmp", "-c", "shared_buffers=8MB", "-c", "max_connections=10"]
`;
const GREEDY = "import time; held = b'x' * (400 << 20); time.sleep(SECONDS); print('it fits')";

test("build, template, shared cache, ssh, out of memory, grow, pause, wake by psql, and commit", async () => {
  await Promise.all([
    publishPostgres(),
    barista("pull", await pythonImage(), "--as", "python-base"),
  ]);
  const project = await folderWith(node.dir, {
    Dockerfile: DOCKERFILE,
    "main.py": "print('first')\n",
  });
  await barista("build", "-t", "env", "--allow-domain", "mirror.test", project);
  await barista(
    "template",
    "build",
    "--mem-mib",
    "256",
    "--ready-cmd",
    "pg_isready -h /tmp",
    "dev",
    "env",
  );

  await barista("volume", "create", "cache", "--size-mib", "64");
  await barista("volume", "cp", join(project, "main.py"), "cache:/cached.py");
  for (const name of ["ann", "bob"]) {
    await barista("run", "--from", "dev", "--name", name, "-v", "cache:/cache:ro");
    expect(await barista("exec", name, "python", "/cache/cached.py")).toBe("first");
  }
  expect((await attempt("exec", "-u", "root", "bob", "touch", "/cache/a")).stderr).toContain(
    "Read-only",
  );
  await barista("destroy", "bob");

  const config = join(node.dir, "ssh-config");
  await writeFile(config, await barista("ssh-config"));
  await run("ssh", ["-F", config, "ann.barista", "sed -i s/first/edited/ main.py"]);

  const forward = launch(["forward", "ann", "0:5432"], { env });
  onTestFinished(() => void forward.child.kill());
  const port = await forward.printed(/127\.0\.0\.1:(\d+)/);
  const psql = async (sql: string) => {
    const command = [
      `${POSTGRES}/bin/psql`,
      "-qAtX",
      "-h127.0.0.1",
      `-p${port}`,
      "-Uapp",
      "postgres",
      "-c",
      sql,
    ];
    const { stdout, stderr } = await new Launched(command).finish();
    return stdout.trim() + stderr;
  };
  const started = await psql(
    "create table notes as select 'kept' as note; select pg_postmaster_start_time()",
  );

  const killed = await attempt("exec", "ann", "python", "-c", GREEDY.replace("SECONDS", "600"));
  expect(killed).toMatchObject({
    code: 137,
    stderr: expect.stringContaining("barista update --mem-mib"),
  });
  await barista("update", "ann", "--mem-mib", "768");
  expect(await barista("exec", "ann", "python", "-c", GREEDY.replace("SECONDS", "2"))).toBe(
    "it fits",
  );

  await barista("pause", "--require-memory", "ann");
  expect(await psql("select note, pg_postmaster_start_time() from notes")).toBe(`kept|${started}`);
  expect(await json("ls")).toMatchObject([{ name: "ann", state: "INSTANCE_STATE_RUNNING" }]);

  await barista("commit", "ann", "env:edited");
  await barista("run", "--name", "next-day", "--mem-mib", "256", "env:edited", "sleep", "1000");
  expect(await barista("exec", "next-day", "python", "main.py")).toBe("edited");
});
