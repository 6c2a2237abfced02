// When a node collects its bucket, and which lost heads the collection must heed.
import { decodeTime } from "ulid";
import { type Bucket, markValue } from "../bucket/bucket.js";
import { collect, type OtherHeads } from "../bucket/collect.js";
import type { Clock } from "../core/clock.js";
import type { Head } from "../gen/barista/journal/v1/bucket_pb.js";
import type { Remains } from "./remains.js";

const DAY_MS = 24 * 3_600_000;

export class Collector {
  /** In a fleet, looks for the heads of other nodes' instances. */
  headsElsewhere: OtherHeads | undefined;

  constructor(
    private readonly needs: { bucket: Bucket; clock: Clock },
    private readonly remains: Remains,
  ) {}

  collect(signal: AbortSignal): Promise<void> {
    const { bucket, clock } = this.needs;
    return collect(bucket, (found) => this.#otherHeads(found, signal), clock.now(), signal);
  }

  /** Each node of a fleet looks, and the first that finds it due does it. */
  async collectDaily(signal: AbortSignal): Promise<void> {
    const { bucket, clock } = this.needs;
    const last = markValue((await bucket.marks(signal)).generation);
    if (!last || decodeTime(last) < clock.now() - DAY_MS) await this.collect(signal);
  }

  async *#otherHeads(found: Set<string>, signal: AbortSignal): AsyncIterable<Head> {
    yield* this.remains.besides(found);
    yield* this.headsElsewhere?.(found, signal) ?? [];
  }
}
