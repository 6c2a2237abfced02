import type { TlsIdentity } from "../gen/barista/guest/v1alpha1/guest_pb.js";

/** The TLS options with which either end of the guest channel trusts its own authority alone. */
export function mutualTls({ key, certificate, authority }: Omit<TlsIdentity, "$typeName">) {
  // Without an authority, Node.js would trust every public one.
  if (!key || !certificate || !authority) {
    throw new Error("A TLS identity needs a key, a certificate and an authority.");
  }
  return {
    key,
    cert: certificate,
    ca: authority,
    minVersion: "TLSv1.3",
    rejectUnauthorized: true,
    ALPNProtocols: ["h2"] as string[],
  } as const;
}
