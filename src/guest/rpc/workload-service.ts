import { createServer as createHttp1Server, type IncomingMessage } from "node:http";
import { createServer as createHttp2Server } from "node:http2";
import type { Socket } from "node:net";
import { create, type DescMethod, fromJsonString, toJson } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { BaristaError, invalid, messageOf, notFound } from "../../core/errors.js";
import { byProtocol } from "../../core/http2.js";
import { WorkloadService } from "../../gen/barista/guest/v1alpha1/workload_pb.js";
import { refuseCall, serveCall } from "./grpc.js";
import type { Questions } from "./questions.js";

const MAX_BODY_BYTES = 4096;

const HTTP_STATUS: Partial<Record<Code, number>> = {
  [Code.InvalidArgument]: 400,
  [Code.FailedPrecondition]: 400,
  [Code.NotFound]: 404,
  [Code.ResourceExhausted]: 429,
};

/** Serves WorkloadService on the connections that it is given, as gRPC or as JSON. */
export function workloadHandler(questions: Questions): (socket: Socket) => void {
  // Each call has the name of its case in a question.
  const ask = ({ localName }: DescMethod, value: unknown) =>
    questions.ask({ case: localName, value } as Parameters<Questions["ask"]>[0]);

  const http2 = createHttp2Server().on("stream", (stream, headers) => {
    stream.on("error", () => {});
    const method = methodAt(headers[":path"]);
    if (method) void serveCall(stream, method, (request) => ask(method, request));
    else refuseCall(stream, noSuchCall());
  });

  async function answer(request: IncomingMessage) {
    const method = request.method === "POST" ? methodAt(request.url) : undefined;
    if (!method) throw noSuchCall();
    const reply = await ask(method, await messageIn(request, method));
    return toJson(method.output, create(method.output, reply));
  }
  const http1 = createHttp1Server(async (request, response) => {
    const [status, body] = await answer(request).then((json) => [200, json] as const, failure);
    const headers = { "content-type": "application/json" };
    response.writeHead(status, headers).end(`${JSON.stringify(body)}\n`);
  });

  return byProtocol(http1, http2);
}

/** Both /barista.guest.v1alpha1.WorkloadService/KeepAwake and /keep-awake name a call. */
function methodAt(path = ""): DescMethod | undefined {
  const name = path.replace(`/${WorkloadService.typeName}`, "").replace(/[/-]/g, "").toLowerCase();
  return WorkloadService.methods.find((method) => method.name.toLowerCase() === name);
}

function noSuchCall(): BaristaError {
  return notFound("POST to /declare-idle, /keep-awake or /checkpoint.");
}

async function messageIn(request: IncomingMessage, { input }: DescMethod) {
  let body = "";
  for await (const part of request.setEncoding("utf8").iterator({ destroyOnReturn: false })) {
    body += part;
    if (body.length > MAX_BODY_BYTES) throw invalid(`Send at most ${MAX_BODY_BYTES} bytes.`);
  }
  try {
    return fromJsonString(input, body.trim() || "{}");
  } catch (error) {
    throw invalid(`The body is not the JSON of a ${input.name}: ${messageOf(error)}.`);
  }
}

/** As the Connect protocol has it. */
function failure(caught: unknown) {
  const { code, message } = BaristaError.from(caught);
  const name = Code[code].replace(/\B[A-Z]/g, "_$&").toLowerCase();
  return [HTTP_STATUS[code] ?? 500, { code: name, message }] as const;
}
