import { afterEach, expect, test, vi } from "vitest";
import { checkHost } from "../../src/setup/check-host.js";
import { program } from "../../src/setup/requirements.js";
import { installMissing, setup } from "../../src/setup/setup.js";

const NOBODY = 65534;
const quietly = { fromDistribution: true, say() {} };

afterEach(() => {
  vi.restoreAllMocks();
  vi.unstubAllEnvs();
});

async function failedChecks() {
  return (await checkHost()).filter(({ ok }) => !ok);
}

test("a host that is set up passes every check, and setup installs nothing on it", async () => {
  const checks = await checkHost();
  expect(checks.filter(({ ok }) => !ok)).toEqual([]);
  expect(checks.find(({ check }) => check === "microvm").detail).toMatch(/, (emulated|on KVM)/);
  const lines: string[] = [];
  await setup({ fromDistribution: true, microvm: true, say: (line) => lines.push(line) });
  expect(lines).toEqual([
    expect.stringContaining("every package"),
    expect.stringMatching(/^runsc/),
    expect.stringMatching(/^microvm has QEMU/),
  ]);
});

test("without root, setup and the checks say to use sudo", async () => {
  // Debian's Node.js does not let a process change its user.
  vi.spyOn(process, "geteuid").mockReturnValue(NOBODY);
  await expect(setup(quietly)).rejects.toThrow("sudo barista setup");
  expect(await failedChecks()).toContainEqual({
    ok: false,
    check: "root",
    detail: expect.stringContaining("sudo barista doctor"),
  });
});

test("a BARISTA_RUNSC that names nothing fails setup, and that one check", async () => {
  vi.stubEnv("BARISTA_RUNSC", "/nonexistent/runsc");
  await expect(setup(quietly)).rejects.toThrow("/nonexistent/runsc");
  expect((await failedChecks()).map(({ check }) => check)).toEqual(["runsc"]);
});

test("on another distribution, setup lists what is missing and fails", async () => {
  const requirements = [program("sh"), program("barista-absent", "its-package")];
  await expect(installMissing(requirements, false, quietly.say)).rejects.toThrow(
    /lacks barista-absent\..*its-package/,
  );
});
