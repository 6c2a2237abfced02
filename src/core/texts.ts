// How every front end writes these values.
import type { Instance, StopReason } from "../gen/barista/node/v1alpha1/node_pb.js";

export function durationText(durationMs: number): string {
  return durationMs < 1000 ? `${Math.round(durationMs)} ms` : `${(durationMs / 1000).toFixed(1)} s`;
}

export function sizeText(bytes = 0n): string {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.max(
    0,
    units.findLastIndex((_, at) => bytes >= 1024 ** at),
  );
  return `${(Number(bytes) / 1024 ** power).toFixed(power > 0 ? 1 : 0)} ${units[power]}`;
}

/** Quotes the arguments that a reader could not otherwise tell apart. */
export function commandText(command: string[]): string {
  return command.map((word) => (/^[^\s"'\\]+$/.test(word) ? word : JSON.stringify(word))).join(" ");
}

export function stopReasonText(reason: StopReason | undefined): string | undefined {
  if (!reason) return undefined;
  const code = reason.exitCode === undefined ? "" : `exit code ${reason.exitCode}`;
  return [reason.requested ? "on request" : "", code, reason.detail].filter(Boolean).join(", ");
}

export function imageText({ spec }: Instance): string {
  return withoutDigest(spec?.template?.oci?.image);
}

export function withoutDigest(image = ""): string {
  return image.replace(/@.*/, "");
}
