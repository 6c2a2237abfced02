import { KeyObject, webcrypto } from "node:crypto";
import {
  BasicConstraintsExtension,
  ExtendedKeyUsage,
  ExtendedKeyUsageExtension,
  KeyUsageFlags,
  KeyUsagesExtension,
  SubjectAlternativeNameExtension,
  X509CertificateGenerator,
} from "@peculiar/x509";

const ALGORITHM = { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" };
/** Nobody could renew a certificate, and a guest's clock is wrong until the node has set it. */
const ALWAYS = { notBefore: new Date(0), notAfter: new Date("9999-12-31T23:59:59Z") };

/** A guest's address may change, so its certificate holds this name. */
export function nameOf(end: "guest" | "host", instanceId: string): string {
  return `${end}.${instanceId.toLowerCase()}.barista.invalid`;
}

/**
 * Makes an authority for one instance, and a TLS identity under it for each end of its channel. The
 * authority's key cannot be exported and ends with this call, so there is never a third.
 */
export async function mintIdentities(instanceId: string) {
  const newKeys = (canExport: boolean) =>
    webcrypto.subtle.generateKey(ALGORITHM, canExport, ["sign", "verify"]);
  const common = { ...ALWAYS, signingAlgorithm: ALGORITHM };
  const keys = await newKeys(false);
  const authority = await X509CertificateGenerator.createSelfSigned({
    ...common,
    name: `CN=Barista instance ${instanceId}`,
    keys,
    extensions: [
      new BasicConstraintsExtension(true, 0, true),
      new KeyUsagesExtension(KeyUsageFlags.keyCertSign, true),
    ],
  });

  async function identity(end: "guest" | "host", use: ExtendedKeyUsage) {
    const { publicKey, privateKey } = await newKeys(true);
    const name = nameOf(end, instanceId);
    const certificate = await X509CertificateGenerator.create({
      ...common,
      subject: `CN=${name}`,
      issuer: authority.subject,
      publicKey,
      signingKey: keys.privateKey,
      extensions: [
        new KeyUsagesExtension(KeyUsageFlags.digitalSignature, true),
        new ExtendedKeyUsageExtension([use], true),
        new SubjectAlternativeNameExtension([{ type: "dns", value: name }]),
      ],
    });
    return {
      key: String(KeyObject.from(privateKey).export({ type: "pkcs8", format: "pem" })),
      certificate: certificate.toString("pem"),
      authority: authority.toString("pem"),
    };
  }

  return {
    guest: await identity("guest", ExtendedKeyUsage.serverAuth),
    host: await identity("host", ExtendedKeyUsage.clientAuth),
  };
}
