import { defineVerbs } from "../../src/instances/verbs/index.js";

/** Every verb, for its kind and its steps. None of these can be run. */
export const allVerbs = Object.values(defineVerbs({}, 0));
