// The engine's types, for operations that act on instances.
import type { DescMessage } from "@bufbuild/protobuf";
import type { Engine as AnyEngine } from "../engine/engine.js";
import type { Run as AnyRun } from "../engine/run.js";
import type { Step as AnyStep, Verb as AnyVerb } from "../engine/verb.js";
import type { Target } from "./target.js";

export type Engine = AnyEngine<Target>;
export type Run<Request = unknown> = AnyRun<Request, Target>;
export type Step<Request = unknown> = AnyStep<Request, Target>;
export type Verb<Desc extends DescMessage = DescMessage> = AnyVerb<Desc, Target>;

/** Infers the request's type from its schema. */
export function defineVerb<Desc extends DescMessage>(verb: Verb<Desc>): Verb<Desc> {
  return verb;
}
