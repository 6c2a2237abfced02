// What the page store and the bucket need of C libraries. Node.js 20 has neither zstd nor a way to find holes.
import { promisify } from "node:util";
import koffi from "koffi";

const zstd = koffi.load("libzstd.so.1");
const createContext = zstd.func("void *ZSTD_createCCtx()");
const freeContext = zstd.func("size_t ZSTD_freeCCtx(void *)");
const setParameter = zstd.func("size_t ZSTD_CCtx_setParameter(void *, int, int)");
const compress = zstd.func("long ZSTD_compress2(void *, void *, size_t, void *, size_t)");
const decompress = zstd.func("long ZSTD_decompress(void *, size_t, void *, size_t)");
const lseek = koffi.load(null).func("long lseek(int, long, int)");

const CHECKSUM_FLAG = 201;
/** More than a frame adds to a block that does not compress. */
const FRAME_OVERHEAD_BYTES = 4096;
const SEEK_DATA = 3;

/** Makes a frame, with a checksum, of each block. */
export function compressBlocks(blocks: Buffer[]): Buffer[] {
  const context = createContext();
  try {
    setParameter(context, CHECKSUM_FLAG, 1);
    return blocks.map((block) => {
      const frame = Buffer.allocUnsafe(block.length + FRAME_OVERHEAD_BYTES);
      const bytes: number = compress(context, frame, frame.length, block, block.length);
      if (bytes < 0) throw new Error(`zstd failed with the code ${-bytes}.`);
      return frame.subarray(0, bytes);
    });
  } finally {
    freeContext(context);
  }
}

/** The code with which zstd says that it could not allocate, which is no fault of the frame's. */
const OUT_OF_MEMORY = -64;

/** Fills `block` from the frame, and returns false if that is damaged. */
export function decompressBlock(frame: Buffer, block: Buffer): boolean {
  const bytes: number = decompress(block, block.length, frame, frame.length);
  if (bytes === OUT_OF_MEMORY) throw new Error("zstd is out of memory.");
  return bytes === block.length;
}

const compressAsync = promisify(
  zstd.func("long ZSTD_compress(void *, size_t, void *, size_t, int)").async,
);
const decompressAsync = promisify(decompress.async);
const contentSize = zstd.func("long ZSTD_getFrameContentSize(void *, size_t)");

/** These two work on another thread. */
export async function compressed(data: Uint8Array): Promise<Buffer> {
  const frame = Buffer.allocUnsafe(data.length + (data.length >> 7) + FRAME_OVERHEAD_BYTES);
  const bytes = Number(await compressAsync(frame, frame.length, data, data.length, 1));
  if (bytes < 0) throw new Error(`zstd failed with the code ${-bytes}.`);
  return frame.subarray(0, bytes);
}

/** The frame is one that `compressed` has made. */
export async function decompressed(frame: Buffer): Promise<Buffer> {
  const data = Buffer.allocUnsafe(Number(contentSize(frame, frame.length)));
  const bytes = Number(await decompressAsync(data, data.length, frame, frame.length));
  if (bytes < 0) throw new Error(`zstd failed with the code ${-bytes}.`);
  return data;
}

/** The first offset from here on that is not in a hole, if there is one. */
export function nextData(fd: number, offset: number): number | undefined {
  const found = Number(lseek(fd, offset, SEEK_DATA));
  if (found >= 0) return found;
  return koffi.errno() === koffi.os.errno.ENXIO ? undefined : offset;
}
