import type { BuildImageRequest } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { StoredImage } from "../images/image-store.js";
import type { Instruction, Lexer } from "./dockerfile.js";
import type { BuiltStage, Events } from "./stage.js";
import type { TimeBudget } from "./time-budget.js";
import type { Workshop } from "./workshop.js";

/** What an instruction that changes files is done with. */
export interface StepContext {
  instruction: Instruction;
  stage: BuiltStage;
  request: BuildImageRequest;
  workshop: Workshop;
  budget: TimeBudget;
  lexer: Lexer;
  /** For the text of a here-document, in which quotes mean nothing. */
  documentLexer: Lexer;
  /** A stage, a context or an image. Without a name it is the build's own context. */
  sourceNamed(name?: string): Events<{ image: StoredImage; isContext: boolean }>;
}
