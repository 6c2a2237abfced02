import { messageOf } from "../../core/errors.js";
import { SIGTERM, signalNumber } from "../../core/signals.js";
import type { ImageStore } from "../../images/image-store.js";
import { imageDigestOf } from "../../journal/records.js";
import type { Run } from "../verb.js";

const MAX_QUOTED = 32;

/**
 * The signal with which the instance's image asks to be stopped. Where that cannot be told, the
 * operation says so and takes SIGTERM, since no image is worth an instance that cannot be stopped.
 */
export async function stopSignalOf(run: Run, images: Pick<ImageStore, "get">): Promise<number> {
  let asked: string | undefined;
  try {
    asked = (await images.get(imageDigestOf(run.target.record)))?.config.stopSignal;
  } catch (error) {
    run.degrade(`the image cannot be read, so the stop signal is SIGTERM: ${messageOf(error)}`);
  }
  if (!asked?.trim()) return SIGTERM;
  const signal = signalNumber(asked);
  if (signal) return signal;
  const quoted = JSON.stringify(asked.slice(0, MAX_QUOTED).replace(/[^ -~]/g, "?"));
  run.degrade(
    `the image's STOPSIGNAL ${quoted} is not a signal, so a stop sends SIGTERM (build it with one such as SIGINT)`,
  );
  return SIGTERM;
}
