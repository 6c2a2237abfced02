import { X509Certificate } from "node:crypto";
import { readFile } from "node:fs/promises";
import { SYSTEM_BUNDLES } from "../core/certificate-files.js";
import { invalid } from "../core/errors.js";

/** The authorities that the host's own programs trust, as one PEM text for each file. */
export async function trustedByHost(): Promise<string[]> {
  const { SSL_CERT_FILE, NODE_EXTRA_CA_CERTS } = process.env;
  const paths = [SSL_CERT_FILE, NODE_EXTRA_CA_CERTS, ...SYSTEM_BUNDLES].flatMap((it) => it || []);
  const texts = await Promise.all(paths.map((path) => readFile(path, "utf8").catch(() => "")));
  return [...new Set(texts.filter(Boolean))];
}

/** The certificate in an authority's file, without its key. */
export function certificateIn(path: string, pem: string): string {
  try {
    return new X509Certificate(pem).toString();
  } catch {
    throw invalid(
      `${path} is damaged. Restore it, since paused instances trust the authority in it.`,
    );
  }
}
