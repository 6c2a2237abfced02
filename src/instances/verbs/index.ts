import type { Verb } from "../verb.js";
import { captureForFork, checkpoint, createSnapshot } from "./checkpoint.js";
import { collectGarbage } from "./collect-garbage.js";
import { create } from "./create.js";
import { deleteSnapshot } from "./delete-snapshot.js";
import { destroy } from "./destroy.js";
import { fork } from "./fork.js";
import { pause } from "./pause.js";
import { pull } from "./pull.js";
import { removeImage } from "./remove-image.js";
import { resume } from "./resume.js";
import { start } from "./start.js";
import { stop } from "./stop.js";

export {
  checkpoint,
  collectGarbage,
  create,
  createSnapshot,
  deleteSnapshot,
  destroy,
  fork,
  pause,
  pull,
  removeImage,
  resume,
  start,
  stop,
};

/** Every kind of operation that a journal may hold. */
export const allVerbs: Verb[] = [
  pull,
  create,
  start,
  stop,
  pause,
  resume,
  checkpoint,
  createSnapshot,
  captureForFork,
  fork,
  deleteSnapshot,
  destroy,
  removeImage,
  collectGarbage,
];
