import { createRegistry, type DescFile, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { FileDescriptorProtoSchema } from "@bufbuild/protobuf/wkt";
import { Code, type ConnectRouter } from "@connectrpc/connect";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Health } from "../gen/grpc/health/v1/health_pb.js";
import {
  ServerReflection,
  type ServerReflectionRequest,
  type ServerReflectionResponseSchema,
} from "../gen/grpc/reflection/v1/reflection_pb.js";

type Answer = MessageInitShape<typeof ServerReflectionResponseSchema>["messageResponse"];

const services = [NodeAgent, Health, ServerReflection];
const files = services.flatMap(({ file }) => withImports(file));
const types = createRegistry(...files);

/** Serves reflection under its current name, and under the one that older clients ask for. */
export function addReflection(router: ConnectRouter): void {
  const method = ServerReflection.method.serverReflectionInfo;
  for (const typeName of [ServerReflection.typeName, "grpc.reflection.v1alpha.ServerReflection"]) {
    const parent = { ...ServerReflection, typeName };
    router.rpc({ ...method, parent }, async function* (requests) {
      for await (const request of requests) {
        const messageResponse = answer(request.messageRequest);
        yield { validHost: request.host, originalRequest: request, messageResponse };
      }
    });
  }
}

function answer(question: ServerReflectionRequest["messageRequest"]): Answer {
  switch (question.case) {
    case "listServices": {
      const service = services.map(({ typeName }) => ({ name: typeName }));
      return { case: "listServicesResponse", value: { service } };
    }
    case "fileByFilename":
      return describe(files.find(({ proto }) => proto.name === question.value));
    case "fileContainingSymbol":
      return describe(fileWith(question.value));
    // The contracts have no extensions.
    case "fileContainingExtension":
      return NOT_FOUND;
    case "allExtensionNumbersOfType":
      if (!types.getMessage(question.value)) return NOT_FOUND;
      return { case: "allExtensionNumbersResponse", value: { baseTypeName: question.value } };
    default:
      return failure(Code.InvalidArgument, "The request asks nothing. Set its message_request.");
  }
}

function fileWith(symbol: string): DescFile | undefined {
  const dot = symbol.lastIndexOf(".");
  const owner = types.get(symbol.slice(0, dot));
  const members =
    owner?.kind === "service" ? owner.methods : owner?.kind === "message" ? owner.fields : [];
  const isMember = members.some(({ name }) => name === symbol.slice(dot + 1));
  return (isMember ? owner : types.get(symbol))?.file;
}

function describe(file: DescFile | undefined): Answer {
  if (!file) return NOT_FOUND;
  const fileDescriptorProto = withImports(file).map(({ proto }) =>
    toBinary(FileDescriptorProtoSchema, proto),
  );
  return { case: "fileDescriptorResponse", value: { fileDescriptorProto } };
}

function withImports(file: DescFile): DescFile[] {
  return [...new Set([file, ...file.dependencies.flatMap(withImports)])];
}

function failure(errorCode: Code, errorMessage: string): Answer {
  return { case: "errorResponse", value: { errorCode, errorMessage } };
}

const NOT_FOUND = failure(
  Code.NotFound,
  "The node's contracts have no such name. List its services.",
);
