// Editors offer an agent their own files and terminals. Those are outside the instance, so an agent
// that used them would work on the wrong machine, and with the user's rights.
import { errorResponse, fieldsOf, METHOD_NOT_FOUND, type Message } from "./messages.js";

const EDITOR_METHODS = /^(fs|terminal)\//;

/** Takes those offers out of an `initialize`, which has the agent use tools of its own. */
export function withoutEditorAccess(message: Message): Message {
  if (message.method !== "initialize") return message;
  const params = { ...fieldsOf(message.params) };
  // The second is its name from ACP 2 on.
  for (const key of ["clientCapabilities", "capabilities"].filter((it) => params[it])) {
    const { fs, terminal, auth, _meta, ...others } = fieldsOf(params[key]);
    const { "terminal-auth": _, ...meta } = fieldsOf(_meta);
    params[key] = _meta ? { ...others, _meta: meta } : others;
  }
  return { ...message, params };
}

/** The answer for an agent that calls one of them all the same. */
export function refusalOf({ id, method }: Message): Message | undefined {
  if (!EDITOR_METHODS.test(String(method))) return undefined;
  const advice = `The editor's files and terminals are outside this instance, so ${method} is not served. "barista acp --verbatim" allows it.`;
  return errorResponse(id, METHOD_NOT_FOUND, advice);
}
