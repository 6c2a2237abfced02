// E2B's own package, unmodified. Three variables aim it at a node; see docs/guides/e2b.md.
// Run: npx tsx examples/e2b.ts
import { Sandbox } from "e2b";

if (!process.env.E2B_API_URL || !process.env.E2B_SANDBOX_URL) {
  throw new Error("Set E2B_API_URL and E2B_SANDBOX_URL, or this would use E2B's own service.");
}

const sandbox = await Sandbox.create();
try {
  await sandbox.files.write("/tmp/hello.py", "print('Hello from a sandbox that has slept')");
  await sandbox.pause();

  const resumed = await Sandbox.connect(sandbox.sandboxId);
  console.log((await resumed.commands.run("python /tmp/hello.py")).stdout);
} finally {
  await sandbox.kill();
}
