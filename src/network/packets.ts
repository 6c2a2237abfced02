// What the packets that the node writes by hand have in common.
export const IPPROTO_TCP = 6;
const IP_HEADER_BYTES = 20;
export const TCP_HEADER_BYTES = 20;

export const octets = (address: string) => address.split(".").map(Number);

/** The Internet checksum of an even number of bytes. */
export function checksum(bytes: Buffer): number {
  let sum = 0;
  for (let at = 0; at < bytes.length; at += 2) sum += bytes.readUInt16BE(at);
  return 0xffff - (sum % 0xffff || 0xffff);
}

/** The IP header of a TCP segment with no options and no data. */
export function ipHeader(source: string, destination: string): Buffer {
  const length = IP_HEADER_BYTES + TCP_HEADER_BYTES;
  const start = [0x45, 0, 0, length, 0, 0, 0, 0, 64, IPPROTO_TCP, 0, 0];
  const header = Buffer.of(...start, ...octets(source), ...octets(destination));
  header.writeUInt16BE(checksum(header), 10);
  return header;
}
