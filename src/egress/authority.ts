// The node's certificate authority, which guests trust for the hosts whose requests the proxy changes.
import { createPrivateKey, KeyObject, webcrypto } from "node:crypto";
import {
  AuthorityKeyIdentifierExtension,
  BasicConstraintsExtension,
  ExtendedKeyUsage,
  ExtendedKeyUsageExtension,
  KeyUsageFlags,
  KeyUsagesExtension,
  SubjectAlternativeNameExtension,
  SubjectKeyIdentifierExtension,
  X509Certificate,
  X509CertificateGenerator,
} from "@peculiar/x509";

const ALGORITHM = { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" };
const DAY_MS = 86_400_000;
/** A paused process has the authority in its memory, so it can never be replaced. */
const AUTHORITY_DAYS = 100 * 365;
export const LEAF_DAYS = 90;

const newKeys = () => webcrypto.subtle.generateKey(ALGORITHM, true, ["sign", "verify"]);
const pemOf = (key: webcrypto.CryptoKey) =>
  String(KeyObject.from(key).export({ type: "pkcs8", format: "pem" }));

/** It begins a day early, since a guest's clock may be behind. */
function validFor(days: number) {
  const nowMs = Date.now();
  return { notBefore: new Date(nowMs - DAY_MS), notAfter: new Date(nowMs + days * DAY_MS) };
}

/** Gives a new authority's certificate and its key, as one PEM text. */
export async function makeAuthority(name: string): Promise<string> {
  const keys = await newKeys();
  const certificate = await X509CertificateGenerator.createSelfSigned({
    ...validFor(AUTHORITY_DAYS),
    signingAlgorithm: ALGORITHM,
    name: `CN=${name}`,
    keys,
    // From 3.13 on, Python refuses a chain without key identifiers and key usages.
    extensions: [
      new BasicConstraintsExtension(true, 0, true),
      new KeyUsagesExtension(KeyUsageFlags.keyCertSign | KeyUsageFlags.cRLSign, true),
      await SubjectKeyIdentifierExtension.create(keys.publicKey),
    ],
  });
  return `${certificate.toString("pem")}\n${pemOf(keys.privateKey)}`;
}

/** Gives a certificate that vouches for itself, and its key, as one PEM text. */
export async function makeIdentity(name: string): Promise<string> {
  const keys = await newKeys();
  const options = {
    ...validFor(AUTHORITY_DAYS),
    signingAlgorithm: ALGORITHM,
    name: `CN=${name}`,
    keys,
  };
  const certificate = await X509CertificateGenerator.createSelfSigned(options);
  return `${certificate.toString("pem")}\n${pemOf(keys.privateKey)}`;
}

/** Gives a function that issues a host's certificate. They all have one key, which is made here. */
export async function openAuthority(pem: string) {
  const authority = new X509Certificate(pem);
  const der = createPrivateKey(pem).export({ type: "pkcs8", format: "der" });
  const signingKey = await webcrypto.subtle.importKey("pkcs8", der, ALGORITHM, false, ["sign"]);
  const { publicKey, privateKey } = await newKeys();
  const common = [
    new BasicConstraintsExtension(false, undefined, true),
    new KeyUsagesExtension(KeyUsageFlags.digitalSignature, true),
    new ExtendedKeyUsageExtension([ExtendedKeyUsage.serverAuth]),
    await SubjectKeyIdentifierExtension.create(publicKey),
    await AuthorityKeyIdentifierExtension.create(authority.publicKey),
  ];
  return async (name: string): Promise<{ cert: string; key: string }> => {
    const certificate = await X509CertificateGenerator.create({
      ...validFor(LEAF_DAYS),
      signingAlgorithm: ALGORITHM,
      subject: "O=Barista",
      issuer: authority.subject,
      publicKey,
      signingKey,
      extensions: [...common, new SubjectAlternativeNameExtension([{ type: "dns", value: name }])],
    });
    return { cert: certificate.toString("pem"), key: pemOf(privateKey) };
  };
}
