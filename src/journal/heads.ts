// The journal's copy of the last head that the bucket has of each instance and template.
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import {
  type Head,
  HeadSchema,
  type HeadSummary,
  HeadSummarySchema,
} from "../gen/barista/journal/v1/bucket_pb.js";
import type { Rows } from "./rows.js";
import type { Write } from "./writer.js";

export class HeadQueries {
  constructor(private readonly rows: Rows) {}

  subjects(): string[] {
    return this.rows.column("SELECT id FROM heads");
  }

  find(subject: string): Head | undefined {
    return this.rows.one((bytes) => fromBinary(HeadSchema, bytes), "heads WHERE id = ?", subject);
  }

  summary(subject: string): HeadSummary | undefined {
    const [bytes] = this.rows.column<Uint8Array>("SELECT summary FROM heads WHERE id = ?", subject);
    return bytes && fromBinary(HeadSummarySchema, bytes);
  }
}

export class HeadWrites {
  constructor(private readonly writes: Write[]) {}

  put(subject: string, summary: HeadSummary, head: Head): void {
    const bytes = [toBinary(HeadSummarySchema, summary), toBinary(HeadSchema, head)];
    this.writes.push(["REPLACE INTO heads VALUES (?, ?, ?)", subject, ...bytes]);
  }

  delete(subject: string): void {
    this.writes.push(["DELETE FROM heads WHERE id = ?", subject]);
  }
}
