// A layer's map follows its data in the same file. It has a bit for each block of the disk, which is
// set if the layer holds that block. It is read a page at a time, and each page covers one region.

export const BLOCK_BYTES = 4096;
export const PAGE_BYTES = 4096;
export const REGION_BLOCKS = 8 * PAGE_BYTES;
export const REGION_BYTES = REGION_BLOCKS * BLOCK_BYTES;

/** The pages of a region of which a layer holds nothing, and everything. They are never changed. */
export const EMPTY_PAGE = Buffer.alloc(PAGE_BYTES);
export const FULL_PAGE = Buffer.alloc(PAGE_BYTES, 0xff);

export const regionCount = (sizeBytes: number) => Math.ceil(sizeBytes / REGION_BYTES);
export const mapBytes = (sizeBytes: number) => regionCount(sizeBytes) * PAGE_BYTES;
export const pageOffset = (sizeBytes: number, region: number) => sizeBytes + region * PAGE_BYTES;

export function hasBit(page: Buffer, bit: number): boolean {
  return (((page[bit >> 3] ?? 0) >> (bit & 7)) & 1) === 1;
}

export function setBit(page: Buffer, bit: number): void {
  page[bit >> 3] = (page[bit >> 3] ?? 0) | (1 << (bit & 7));
}

/** A new page, each byte of which is made from those of two others. */
export function combined(a: Buffer, b: Buffer, combine: (a: number, b: number) => number): Buffer {
  const page = Buffer.allocUnsafe(PAGE_BYTES);
  for (let at = 0; at < PAGE_BYTES; at++) page[at] = combine(a[at] ?? 0, b[at] ?? 0);
  return page;
}

/** Each stretch of set bits, as its first and the one after its last. */
export function* runsIn(page: Buffer): Generator<[number, number]> {
  for (let bit = 0; bit < REGION_BLOCKS; ) {
    const first = bit;
    const isSet = hasBit(page, first);
    const alike = isSet ? 0xff : 0;
    while (bit < REGION_BLOCKS && hasBit(page, bit) === isSet) {
      bit = page[bit >> 3] === alike ? (bit | 7) + 1 : bit + 1;
    }
    if (isSet) yield [first, bit];
  }
}
