// The console follows only the commands that it has started, and knows them by the end of their ids. Any
// other would wait for ever for a client that has gone without a word, as a closed page does.
import { ulid } from "ulid";

const MARK = "C0NS01E";

export const newTerminalId = () => ulid().slice(0, -MARK.length) + MARK;

export const isTerminalId = (processId: string) => processId.endsWith(MARK);
