// Prints "N passed, N failed" from vitest's JSON report and its exit status.
import { existsSync, readFileSync } from "node:fs";

const [reportPath, exitStatus] = process.argv.slice(2);
const files = existsSync(reportPath)
  ? JSON.parse(readFileSync(reportPath, "utf8")).testResults
  : [];
const tests = files.flatMap((file) => file.assertionResults);
const passed = tests.filter((test) => test.status === "passed").length;

// A test that did not run counts as failed, and so does a file that failed outside its tests.
const brokenFiles = files.filter(
  (file) => file.status === "failed" && file.assertionResults.every((t) => t.status === "passed"),
);
const failed = tests.length - passed + brokenFiles.length;
console.log(`${passed} passed, ${Math.max(failed, exitStatus === "0" ? 0 : 1)} failed`);
