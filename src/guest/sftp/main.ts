// An SFTP server on stdin and stdout, for `barista ssh`. It runs as a command, and so as the user.
import { existsSync } from "node:fs";
import { Fields, packet } from "./packets.js";
import { EXTENSIONS, REQUESTS, type Reply, STATUS, status } from "./requests.js";

const INIT = 1;
const VERSION = 2;
const STATUSES: Record<string, number> = {
  ENOENT: STATUS.missing,
  ENOTDIR: STATUS.missing,
  EACCES: STATUS.denied,
  EPERM: STATUS.denied,
  EROFS: STATUS.denied,
};

function answer(request: Buffer): Buffer {
  const type = request.readUInt8();
  if (type === INIT) return packet(VERSION, [3, ...EXTENSIONS.flatMap((name) => [name, "1"])]);
  const fields = new Fields(request.subarray(1));
  const id = fields.uint32();
  const [kind, rest] = replyTo(type, fields);
  return packet(kind, [id, ...rest]);
}

function replyTo(type: number, fields: Fields): Reply {
  try {
    const reply = REQUESTS[type] ? REQUESTS[type](fields) : status(STATUS.unsupported);
    return Array.isArray(reply) ? (reply as Reply) : status(STATUS.ok);
  } catch (error) {
    const { code = "", message } = error as NodeJS.ErrnoException;
    return status(STATUSES[code] ?? STATUS.failure, message);
  }
}

async function* serve(input: AsyncIterable<Buffer>) {
  let unread = Buffer.alloc(0);
  for await (const chunk of input) {
    unread = Buffer.concat([unread, chunk]);
    while (unread.length >= 4 && unread.length >= 4 + unread.readUInt32BE()) {
      const end = 4 + unread.readUInt32BE();
      yield answer(unread.subarray(4, end));
      unread = unread.subarray(end);
    }
  }
}

const { HOME = "" } = process.env;
if (existsSync(HOME)) process.chdir(HOME);
void (async () => {
  for await (const reply of serve(process.stdin)) {
    await new Promise((written) => process.stdout.write(reply, written));
  }
})();
