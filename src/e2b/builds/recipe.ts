// E2B's steps as a Dockerfile.
import { posix } from "node:path";
import { z } from "zod";
import { invalid } from "../../core/errors.js";

const Step = z.strictObject({
  type: z.enum(["RUN", "COPY", "ENV", "WORKDIR", "USER"]),
  args: z.array(z.string()).default([]),
  force: z.boolean().optional(),
  filesHash: z.string().optional(),
  // These three are for the SDK itself.
  forceUpload: z.boolean().optional(),
  resolveSymlinks: z.boolean().optional(),
  gzip: z.boolean().optional(),
});

export const Recipe = z.strictObject({
  fromImage: z.string().optional(),
  fromTemplate: z.string().optional(),
  steps: z.array(Step).default([]),
  force: z.boolean().optional(),
  startCmd: z.string().optional(),
  readyCmd: z.string().optional(),
});
export type Recipe = z.infer<typeof Recipe>;

const USUAL_USER = "user";
/** Gives the image the account in $0, with sudo, unless it has that. */
const ADD_USER = `if ! grep -q "^$0:" /etc/passwd 2>/dev/null; then
  if command -v useradd >/dev/null; then useradd --create-home --shell "$(command -v bash || echo /bin/sh)" "$0"
  else id=1000; while grep -q ":$id:" /etc/passwd /etc/group 2>/dev/null; do id=$((id + 1)); done
    echo "$0:x:$id:$id::/home/$0:/bin/sh" >>/etc/passwd && echo "$0:x:$id:" >>/etc/group &&
    mkdir -p "/home/$0" && chown $id:$id "/home/$0"; fi || exit
  mkdir -p /etc/sudoers.d && echo "$0 ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/$0"
fi`;

/** Runs a line as E2B does, in bash if there is one, and in the user's home unless a folder is set. */
export function inShell(line: string, hasWorkdir: boolean): string[] {
  const start = `${hasWorkdir ? "" : "cd 2>/dev/null; "}[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0"`;
  return ["/bin/sh", "-c", start, line];
}

const quoted = (text: string) => `"${text.replace(/["\\$]/g, "\\$&")}"`;
const literal = (text: string) => text.replace(/["'\\$]/g, "\\$&");

/** `base` is an image, and `inherited` what a template that was built here has set. */
export function dockerfileOf(
  recipe: Recipe,
  base: string,
  inherited: { user?: string; workdir?: string; hasStartCmd: boolean },
) {
  const lines = ["ARG BASE", "FROM $BASE"];
  const buildArgs: Record<string, string> = { BASE: base };
  /** The number of the step that each line is for, where the base is 0. */
  const stepOfLine = [0, 0, 0];
  let { user = USUAL_USER, workdir } = inherited;
  let noCacheFromLine = recipe.force ? 1 : 0;
  const asUser = (name: string, cmd: string[]) => [
    `USER ${quoted(name)}`,
    `RUN ${JSON.stringify(cmd)}`,
    `USER ${quoted(user)}`,
  ];
  const addUser = () =>
    /^(root|\d+)(:|$)/.test(user)
      ? [`USER ${quoted(user)}`]
      : asUser("0", ["/bin/sh", "-c", ADD_USER, user.replace(/:.*/, "")]);
  const home = () => (user === "root" ? "/root" : `/home/${user}`);

  function linesOf({ type, args, filesHash }: Recipe["steps"][number]): string[] {
    const [first = "", second, owner, mode] = args;
    if (type === "RUN") return asUser(second || user, inShell(first, !!workdir));
    if (args.some((it) => /[\r\n]/.test(it)) && type !== "ENV")
      throw invalid(`${type} cannot have a line break.`);
    if (type === "USER") {
      user = first;
      return addUser();
    }
    if (type === "WORKDIR") {
      workdir = posix.resolve(workdir ?? home(), first);
      return [`WORKDIR ${quoted(workdir)}`];
    }
    if (type === "COPY") {
      if (!/^\w+$/.test(filesHash ?? "") || !second)
        throw invalid("COPY needs a source, a destination and its files' hash.");
      const flags = [
        `--from=${filesHash}`,
        `--chown=${quoted(owner || user)}`,
        ...(mode ? [`--chmod=${quoted(mode)}`] : []),
      ];
      // The archive has only what the pattern matched, so `**` can stand for all that is there.
      const source = first.includes("**") ? first.replace(/[^/]*[*?[].*/, "") || "." : first;
      const destination = second.startsWith("/") ? second : `${workdir ?? home()}/${second}`;
      return [`COPY ${flags.join(" ")} ${JSON.stringify([literal(source), literal(destination)])}`];
    }
    return args.flatMap((name, n) => {
      const value = args[n + 1] ?? "";
      if (n % 2 === 1) return [];
      if (!/^[^\s="'\\$]+$/.test(name)) throw invalid(`"${name}" cannot name a variable.`);
      // A value may name other variables, but one of several lines can only be passed as it is.
      if (!/[\r\n]/.test(value)) return `ENV ${name}="${value.replace(/"|\\(?!\$)/g, "\\$&")}"`;
      const arg = `E2B_VALUE_${Object.keys(buildArgs).length}`;
      buildArgs[arg] = value;
      return [`ARG ${arg}`, `ENV ${name}=$${arg}`];
    });
  }
  const add = (step: number, more: string[]) => {
    lines.push(...more);
    stepOfLine.push(...more.map(() => step));
  };

  add(0, addUser());
  for (const [index, step] of recipe.steps.entries()) {
    if (step.force) noCacheFromLine ||= lines.length + 1;
    add(index + 1, linesOf(step));
  }
  // An image's own command never runs.
  if (!inherited.hasStartCmd) {
    const start = recipe.startCmd ? inShell(recipe.startCmd, !!workdir) : [];
    add(recipe.steps.length, ["ENTRYPOINT []", `CMD ${JSON.stringify(start)}`]);
  }
  return { dockerfile: lines.join("\n"), buildArgs, noCacheFromLine, stepOfLine, user, workdir };
}
