import { GUEST_BUNDLE_DIR } from "./guest-layout.js";

/** In the guest's half of a bundle. It holds a `GuestCommand`. */
export const COMMAND_FILE = "command.json";

/** What a sandbox runs as PID 1. This is its whole environment: the image's has no part in it. */
export interface GuestCommand {
  argv: string[];
  env: Record<string, string>;
}

/** The part of the agent's command that runs the bundle's Node.js, for another script to follow. */
export function nodeCommand({ argv }: GuestCommand): string[] {
  const script = argv.findIndex((word) => word.endsWith(".cjs"));
  return argv.slice(argv.indexOf(`${GUEST_BUNDLE_DIR}/bin/loader`), script);
}
