import type { MessageInitShape } from "@bufbuild/protobuf";
import type { BuildImageResponseSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { ImageConfig } from "../images/image-config.js";
import type { StoredImage } from "../images/image-store.js";

type Event = NonNullable<MessageInitShape<typeof BuildImageResponseSchema>["event"]>;

/** Work that reports to the build's client as it goes. */
export type Events<Result> = AsyncGenerator<Event, Result>;

/** A stage, as far as it has been built. */
export interface BuiltStage {
  /** Only its files count. */
  files: StoredImage;
  config: ImageConfig;
  /** The values of the ARGs that it has declared. */
  args: Record<string, string>;
}
