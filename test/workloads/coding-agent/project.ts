// The files that the stand-in model writes.

const control = (name, more = "") =>
  `Package: ${name}\nVersion: 1.0\nArchitecture: all\nMaintainer: nobody\nDescription: ${name}\n${more}`;

/** Two Debian packages, one of which needs the other, and a Python wheel. */
export const PACKAGES = {
  "packages/greeting/DEBIAN/control": control("greeting"),
  "packages/greeting/usr/include/greeting.h": '#define GREETING "hello"\n',
  "packages/greeter/DEBIAN/control": control("greeter", "Depends: greeting\n"),
  "packages/greeter/DEBIAN/postinst": "#!/bin/sh\nuseradd --system greeter\n",
  "packages/wheel/shout.py": "import sys\ndef main(): print(sys.stdin.read().upper(), end='')\n",
  "packages/wheel/shout-1.0.dist-info/METADATA":
    "Metadata-Version: 2.1\nName: shout\nVersion: 1.0\n",
  "packages/wheel/shout-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
  "packages/wheel/shout-1.0.dist-info/entry_points.txt": "[console_scripts]\nshout = shout:main\n",
  "packages/wheel/shout-1.0.dist-info/RECORD": "",
};

const PARTS = Array.from({ length: 4 }, (_, n) => `part${n}`);

const part = (name, n) => `#include <stdint.h>
void *${name}(void *slot) {
  uint64_t x = ${n + 1};
  for (int i = 0; i < 200000; i++) x = x * 6364136223846793005u + ${2 * n + 1};
  *(uint64_t *)slot = x;
  return 0;
}
`;

const MAIN = `#include <greeting.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
${PARTS.map((name) => `void *${name}(void *);`).join("\n")}
int main(void) {
  void *(*parts[])(void *) = {${PARTS}};
  enum { COUNT = sizeof parts / sizeof *parts };
  pthread_t threads[COUNT];
  uint64_t slots[COUNT], sum = 0;
  for (int i = 0; i < COUNT; i++) pthread_create(&threads[i], 0, parts[i], &slots[i]);
  for (int i = 0; i < COUNT; i++) pthread_join(threads[i], 0), sum += slots[i];
  printf("%s world %lx\\n", GREETING, sum);
}
`;

/** It counts its replies in memory, and runs the build again whenever a source file changes. */
const SERVER = `const { execFile, execFileSync } = require("child_process");
const fs = require("fs");
let replies = 0;
fs.watch("src", (_, name) => {
  if (name !== "main.c") return;
  execFileSync("make", ["-s"]);
  fs.writeFileSync("/tmp/rebuilt", "");
});
require("http")
  .createServer((_, response) =>
    execFile("build/app", (error, output) => response.end(++replies + " " + (error ?? output))),
  )
  .listen(3000, "127.0.0.1", () => fs.writeFileSync("/tmp/server.pid", String(process.pid)));
`;

/** A threaded C program that needs a header from the packages, and a dev server for it. */
export const SOURCES = {
  ...Object.fromEntries(PARTS.map((name, n) => [`src/${name}.c`, part(name, n)])),
  "src/main.c": MAIN,
  "server.js": SERVER,
  ".gitignore": "build\npackages\n",
  Makefile: `build/app: $(patsubst src/%.c,build/%.o,$(sort $(wildcard src/*.c)))
\tgcc -pthread -o $@ $^
build/%.o: src/%.c
\tmkdir -p build && gcc -O2 -Wall -c -o $@ $<
`,
};
