// What an image finds under Docker, and must find here.
import { beforeAll, expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import { needsGuards } from "../../src/runtimes/runsc/legacy/guards.js";
import { debianImage } from "../support/debian-image.js";
import { eventually } from "../support/driver.js";
import { IS_REAL_HYPEMAN } from "../support/extent.js";
import { addBusybox, cachedImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const hasOldGvisor = needsGuards((await findRunsc()).release);

/** As the image of a database or a web server leaves them. */
const FILL = `mkdir -p run/db tmp/seed var/log; chown 1000:1000 run/db; chmod 775 run/db
  echo shipped >tmp/seed/data; ln -s /dev/stderr var/log/error.log`;
const image = await cachedImage("server", [import.meta.filename], async (rootfs) => {
  await addBusybox(rootfs);
  await run("sh", ["-c", FILL], { cwd: rootfs });
});

const ENTRYPOINT = `set -e; touch /var/log/error.log; echo by the link >>/var/log/error.log
  echo by process 1 >/proc/1/fd/1; echo its stderr >>/proc/1/fd/2; echo plainly
  echo $$ >/run/db/pid; exec sleep infinity`;

onEachRuntime(({ node, runtime, can }) => {
  // The guests of hypeman's stand-in are set up as on the old gVisor.
  const isOld = runtime === "hypeman" ? !IS_REAL_HYPEMAN : hasOldGvisor && runtime === "runsc";
  // A container can mount nothing, and its process 1 is root's.
  const user = runtime === "fake" ? "root" : "app";
  async function cycle(id) {
    if (!can.memorySnapshot) return;
    await node.pause(id);
    await node.resume(id, { requireMemory: true });
  }
  let id: string;
  beforeAll(async () => {
    const process = {
      startCmd: ["sh", "-c", ENTRYPOINT],
      readyCmd: ["test", "-s", "/run/db/pid"],
      user,
    };
    id = await node.run(image, { process, resources: { memMib: 64n } });
  });
  async function log() {
    let text = "";
    for await (const { data } of node.api.readLogs({ instanceId: id })) text += Buffer.from(data);
    return text;
  }

  test("what is written to a link to /dev/stderr, or to process 1, is in the log, in order", async () => {
    await cycle(id);
    await node.sh(id, "touch /var/log/error.log && echo by a command >/proc/1/fd/1");
    await eventually(async () => (await log()).includes("command"));
    expect(await log()).toBe("by the link\nby process 1\nits stderr\nplainly\nby a command\n");
    expect(await node.sh(id, "ps -o pid | grep -c '^ *1$'")).toBe("1");
  });

  test(`/tmp can be larger than memory${isOld ? " only on a current gVisor" : ""}`, async () => {
    const fill = "for n in $(seq 100); do cat /tmp/one || exit; done";
    await node.sh(id, "dd if=/dev/urandom bs=1M count=1 >/tmp/one");
    const { stderr } = await node.exec(id, ["sh", "-c", `${fill} >/tmp/big`]);
    if (isOld) {
      expect(stderr).toContain("No space left");
    } else {
      await cycle(id);
      expect(await node.sh(id, "md5sum </tmp/big")).toBe(await node.sh(id, `${fill} | md5sum`));
    }
    await node.sh(id, "rm /tmp/big");
  });

  test("a deleted file, pipe and folder of /tmp do not prevent a pause", async () => {
    const holder = `mkdir /tmp/work; cd /tmp/work; echo file >f; mkfifo p; exec 3<f 4<>p
      echo pipe >&4; rm -r /tmp/work; : >/tmp/held; until [ -e /tmp/go ]; do sleep 0.1; done; cat <&3; head -1 <&4`;
    await node.sh(id, `(${holder}) >/tmp/read 2>&1 & until [ -e /tmp/held ]; do sleep 0.1; done`);
    await cycle(id);
    await cycle(id);
    await node.sh(id, ": >/tmp/go; until grep -q pipe /tmp/read; do sleep 0.1; done");
    expect(await node.sh(id, "cat /tmp/read")).toBe("file\npipe");
  });

  test("each boot finds /run and /tmp as the image has them, with their owners", async () => {
    // hypeman's stand-in adds a hidden file to every /tmp.
    const LOOK =
      "stat -c '%n %u %a' /run/db /tmp; cat /tmp/seed/data; find /tmp /run/db -type f ! -name .on-disk | sort";
    await node.sh(
      id,
      "touch /run/db/stale /tmp/stale; mkdir -p /tmp/deep/er; touch /tmp/deep/er/stale",
    );
    await node.stop(id, 0);
    await node.start(id);
    await node.untilReady(id);
    expect(await node.sh(id, LOOK)).toBe(
      "/run/db 1000 775\n/tmp 0 1777\nshipped\n/run/db/pid\n/tmp/seed/data",
    );
  });

  if (runtime === "hypeman") return;

  test("a plain user has sudo, and git finds no change after a pause", async () => {
    const debian = await node.run(debianImage(), {
      process: { user: "app", workdir: "/home/app" },
    });
    const sudo = await node.exec(debian, ["sudo", "id", "-u"]);
    expect(sudo.stdout).toBe(isOld ? "" : "0\n");

    const git = "git -c user.name=a -c user.email=a@example.com";
    await node.sh(
      debian,
      `git init -q r; cd r; for n in 1 2 3; do echo $n >$n; done; touch -d '1 hour ago' *; git add .; ${git} commit -qm one`,
    );
    await node.sh(debian, "cd r; echo more >>1; git diff >../patch; git checkout -q 1");
    await cycle(debian);
    expect(await node.sh(debian, "cd r; git diff-index HEAD")).toBe("");
    await node.sh(debian, "cd r; git apply --index ../patch; echo x >2");
    expect(await node.sh(debian, "cd r; git diff-index --name-only HEAD")).toBe("1\n2");
    expect((await node.exec(debian, ["sudo", "id", "-u"])).stdout).toBe(sudo.stdout);
    await node.destroy(debian);
  });

  if (runtime === "fake") return;

  test("root can ping", async () => {
    const ping = await node.exec(id, ["ping", "-c1", "127.0.0.1"], { user: "root" });
    expect(ping.code).toBe(isOld ? 1 : 0);
  });
});
