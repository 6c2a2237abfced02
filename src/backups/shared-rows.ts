// What a node has besides its instances and templates, as named values that another node can take.
import { readFileSync } from "node:fs";
import { writeDurably } from "../host/files.js";
import type { Journal } from "../journal/journal.js";

export const FILE = "files/";

export type RowValues = Map<string, Uint8Array>;

export class SharedRows {
  readonly #fileValues: RowValues;
  /** Is called once a row has changed. */
  onChange = async (_path: string): Promise<void> => {};

  constructor(
    private readonly journal: Journal,
    /** The paths of the node's own keys, by name. A node reads them when it starts. */
    private readonly files: Record<string, string>,
  ) {
    this.#fileValues = new Map(
      Object.entries(files).map(([name, path]) => [FILE + name, readFileSync(path)]),
    );
  }

  read(): RowValues {
    const rows = this.journal.read.projects.sharedRows();
    return new Map([
      ...this.#fileValues,
      ...rows.map(({ path, record }) => [path, record] as const),
    ]);
  }

  /** Whether the path is one that this node would have. */
  takes(path: string): boolean {
    return this.#fileValues.has(path) || /^(secrets|keys|quotas)\//.test(path);
  }

  async apply(path: string, value: Uint8Array | undefined): Promise<void> {
    const file = path.startsWith(FILE) && this.files[path.slice(FILE.length)];
    if (file && value) {
      await writeDurably(file, value);
      this.#fileValues.set(path, value);
    } else if (!file) {
      await this.journal.commit((tx) => tx.projects.setSharedRow(path, value));
      await this.journal.eraseDeleted();
    }
    await this.onChange(path);
  }
}
