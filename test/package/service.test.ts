// No systemd runs the unit here, so its ExecStop line is run as systemd would, with stand-ins.
import { spawnSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";

const unit = readFileSync(new URL("../../packaging/barista.service", import.meta.url), "utf8");

/** Runs ExecStop on a host in the given state. Whatever `barista` is asked to do is in stdout. */
function stopService(hostState: string) {
  const dir = mkdtempSync(join(tmpdir(), "barista-unit-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const standIn = (name: string, script: string) =>
    writeFileSync(join(dir, name), `#!/bin/sh\n${script}\n`, { mode: 0o755 });
  // The real one fails in every state but "running".
  standIn(
    "systemctl",
    `[ "$*" = is-system-running ] && echo "${hostState}" && [ "${hostState}" = running ]`,
  );
  standIn("barista", 'echo "barista $*"');

  const [, shell = "", script = ""] = /^ExecStop=(\S+) -c '(.*)'$/m.exec(unit) ?? [];
  // systemd would expand a single dollar sign, a percent sign or a backslash itself.
  expect(script.replaceAll("$$", "")).not.toMatch(/[$%\\]/);
  const args = ["-c", script.replaceAll("$$", () => "$")];
  return spawnSync(shell, args, { env: { PATH: dir }, encoding: "utf8" });
}

test("the unit drains when the host is going down", () => {
  expect(stopService("stopping")).toMatchObject({ status: 0, stdout: "barista drain\n" });
});

test.each(["running", "degraded", "starting", ""])(
  "the unit does not drain when the service alone stops, on a host that is %j",
  (state) => expect(stopService(state)).toMatchObject({ status: 0, stdout: "" }),
);
