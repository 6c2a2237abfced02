import { invalid } from "../../core/errors.js";

const DEFAULT_URL = "http://localhost:4973";
const HYPERVISORS = ["firecracker", "cloud-hypervisor", "qemu", "qemu-microvm", "vz"];

export interface Settings {
  /** With no slash at its end. */
  url: string;
  apiKey: string;
  /** Unset leaves the choice to the server. */
  hypervisor?: string;
}

/** The variables are the ones that hypeman's own tools read. */
export function readSettings(env: NodeJS.ProcessEnv, givenHypervisor?: string): Settings {
  const apiKey = unquoted(env.HYPEMAN_API_KEY).replace(/^bearer\s+/i, "");
  if (!apiKey) throw invalid("HYPEMAN_API_KEY is not set. Set it to a token of a hypeman server.");
  if (!/^[!-~]+$/.test(apiKey)) {
    throw invalid(
      "HYPEMAN_API_KEY holds a space or a special character. Set it to the token alone.",
    );
  }
  const hypervisor = givenHypervisor?.trim().toLowerCase().replace(/[ _]/g, "-");
  if (hypervisor !== undefined && !HYPERVISORS.includes(hypervisor)) {
    throw invalid(
      `There is no hypervisor "${givenHypervisor}". Name one of: ${HYPERVISORS.join(", ")}.`,
    );
  }
  return { url: parseUrl(unquoted(env.HYPEMAN_BASE_URL) || DEFAULT_URL), apiKey, hypervisor };
}

function parseUrl(text: string): string {
  const url = URL.parse(text.includes("://") ? text : `http://${text}`);
  if (url && /^https?:$/.test(url.protocol) && !url.username && !url.password) {
    return url.origin + url.pathname.replace(/\/+$/, "");
  }
  throw invalid(`HYPEMAN_BASE_URL must be a plain HTTP address, such as ${DEFAULT_URL}.`);
}

function unquoted(value = ""): string {
  return value.trim().replace(/^(["'])(.*)\1$/s, "$2");
}
