// The stand-in for a model: a fixed list of tool calls for each task. No output holds a time, a
// process id or an order that depends on scheduling, so any two runs can be compared.
import { PACKAGES, SOURCES } from "./project.js";

const bash = (title, command) => ({ title, tool: "bash", input: { command } });
const mcp = (title, tool, input = {}) => ({ title, tool, input });
const query = (title) => mcp(title, "http_get", { port: 3000, path: "/", times: 4 });
const waitFor = (path) => `timeout 120 sh -c 'until [ -e ${path} ]; do sleep 0.2; done'`;

const GIT = `export GIT_{AUTHOR,COMMITTER}_{NAME=agent,EMAIL=agent@example.invalid,DATE='1700000000 +0000'}`;

export const TASKS = {
  "Install with apt": [
    mcp("write the packages", "write_files", { files: PACKAGES }),
    bash(
      "make a repository",
      `cd packages; chmod +x greeter/DEBIAN/postinst; mkdir /srv/apt
      for name in greeting greeter; do
        deb=/srv/apt/$name.deb; SOURCE_DATE_EPOCH=1700000000 dpkg-deb --build $name $deb >/dev/null
        dpkg-deb --field $deb
        printf 'Filename: %s\\nSize: %s\\nSHA256: %.64s\\n\\n' $name.deb $(stat -c%s $deb) "$(sha256sum $deb)"
      done | tee /srv/apt/Packages
      echo 'deb [trusted=yes] copy:/srv/apt ./' >/etc/apt/sources.list`,
    ),
    bash(
      "apt-get install",
      `apt-get -qq update; DEBIAN_FRONTEND=noninteractive apt-get -qq install greeter >/tmp/apt.log 2>&1 || cat /tmp/apt.log
      dpkg-query --show -f '\${Package} \${Status}\\n' 'greet*'; id -un greeter; dpkg --audit`,
    ),
  ],
  "Install with pip": [
    bash(
      "pip install",
      `mkdir /srv/wheels; cd packages/wheel; python3 -m zipfile -c /srv/wheels/shout-1.0-py3-none-any.whl *
      PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore pip -q install --no-index -f /srv/wheels shout
      echo installed | shout`,
    ),
  ],
  "Build C with make": [
    mcp("write the sources", "write_files", { files: SOURCES }),
    bash("make", "make -s -j3; build/app; sha256sum build/*"),
  ],
  "Commit with git": [
    bash(
      "commit",
      `${GIT}; git init -q -b main; git add .; git commit -qm Start
      for n in $(seq 3); do seq $n 2 19000 >>table; git add table; git commit -qm "Add $n"; done
      git rev-parse HEAD`,
    ),
    bash(
      "pack and clone",
      "git gc -q; git clone -q --no-local . /srv/clone; cd /srv/clone; git fsck; git log -p",
    ),
  ],
  "Run a dev server": [
    bash(
      "start the server",
      `node server.js >/var/tmp/server.log 2>&1 & ${waitFor("/tmp/server.pid")}`,
    ),
    query("query"),
    bash(
      "edit",
      `sed -i s/world/again/ src/main.c; ${waitFor("/tmp/rebuilt")}; curl -sS 127.0.0.1:3000 | shout`,
    ),
    query("query again"),
    bash(
      "stop and commit",
      `kill $(cat /tmp/server.pid); cat /var/tmp/server.log; ${GIT}; git commit -qam Edit
      git status --short; git log --format='%H %s'`,
    ),
  ],
  "Change user, and trace": [
    bash("su and sudo", "su app -c 'id -un'; sudo -u app id -un 2>/dev/null"),
    bash(
      "strace",
      `strace -f -qq -o /tmp/trace -e trace=execve sh -c 'build/app; build/app'
      grep -c 'execve("build/app"' /tmp/trace`,
    ),
    mcp("history", "history"),
  ],
};

/** The call that follows these results. Like a careful model, it stops at a failure. */
export function nextCall(task: string, results: { failed: boolean }[]) {
  return results.at(-1)?.failed ? undefined : TASKS[task][results.length];
}
