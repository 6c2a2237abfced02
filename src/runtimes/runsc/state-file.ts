/** The tag that precedes a value in gVisor's state encoding. */
enum Tag {
  Bool,
  Int,
  Uint,
  Float32,
  Float64,
  Nil,
  Ref,
  String,
  Slice,
  Array,
  Map,
  Struct,
  NoObjects,
  Multiple,
  Interface,
  Complex64,
  Complex128,
  Type,
}

enum TypeSpec {
  Id,
  Pointer,
  Array,
  Slice,
  Map,
  Nil,
}

const MAGIC = "gVisorSF";
const HASH_BYTES = 32;

/** The encodings of `true`, and of the zero value of any type. */
export const TRUE = Buffer.of(Tag.Bool, 1);
export const ZERO = Buffer.of(Tag.Nil);

/** Where one encoded value lies. */
export interface Span {
  start: number;
  end: number;
}

export interface Struct {
  id: number;
  type: string;
  has(field: string): boolean;
  field(name: string): Span;
}

/** Most chunks have a few bytes, so an object for each would cost more than all the rest of the reading. */
function joinChunks(chunks: Buffer): Buffer {
  const joined = Buffer.allocUnsafe(chunks.length);
  let length = 0;
  for (let at = 0; at < chunks.length; ) {
    const end = Math.min(at + 4 + chunks.readUInt32BE(at), chunks.length);
    for (at += 4; at < end; at++) joined[length++] = chunks[at] ?? 0;
  }
  return joined.subarray(0, length);
}

/**
 * An uncompressed checkpoint.img: a header, and then two graphs of objects, the CPU's features and the
 * kernel. In 20240729 a hash follows the header, and the graphs come in length-prefixed chunks. This reads
 * just enough of the kernel's graph to find structs by type and to replace their fields.
 */
export class StateFile {
  readonly #header: Buffer;
  readonly #data: Buffer;
  readonly #edits: (Span & { value: Buffer })[] = [];
  #types: { name: string; fields: string[] }[] = [];
  #objects = new Map<number, number>();
  #at = 0;

  constructor(file: Buffer, form: "chunked" | "plain") {
    if (file.toString("latin1", 0, MAGIC.length) !== MAGIC) throw new Error("It is no state file.");
    const at = 16 + Number(file.readBigUInt64BE(8)) + (form === "chunked" ? HASH_BYTES : 0);
    this.#header = file.subarray(0, at);
    this.#data = form === "chunked" ? joinChunks(file.subarray(at)) : file.subarray(at);
    this.#indexGraph();
    this.#indexGraph();
  }

  /** Every object of a struct type, such as `pkg/sentry/vfs.EpollInstance`. */
  structs(typeName: string): Struct[] {
    const typeId = this.#types.findIndex(({ name }) => name === typeName) + 1;
    const found: Struct[] = [];
    for (const [id, start] of typeId ? this.#objects : []) {
      this.#at = start;
      if (this.#uint() === Tag.Struct && this.#uint() === typeId)
        found.push(this.struct({ start }, id));
    }
    return found;
  }

  /** The struct that is a field of another. */
  struct({ start }: Pick<Span, "start">, id = 0): Struct {
    this.#at = start;
    const type = this.#uint() === Tag.Struct ? this.#types[this.#uint() - 1] : undefined;
    if (!type) throw new Error(`It has no struct at byte ${start}.`);
    const { name, fields } = type;
    // A single field comes without a count.
    if (fields.length > 1 && this.#uint() !== Tag.Multiple)
      throw new Error(`${name} has an unknown shape.`);
    const spans = Array.from({ length: fields.length > 1 ? this.#uint() : 1 }, () => this.#span());
    const field = (wanted: string) => {
      const span = spans[fields.indexOf(wanted)];
      if (!span) throw new Error(`${name} has no field ${wanted}.`);
      return span;
    };
    return { id, type: name, has: (wanted) => fields.includes(wanted), field };
  }

  /** The struct that is the object with this id. */
  object(id: number): Struct {
    return this.struct({ start: this.#objects.get(id) ?? this.#data.length }, id);
  }

  isPointer({ start }: Span): boolean {
    return this.#data[start] === Tag.Ref;
  }

  /** A value as it is encoded. */
  encoded({ start, end }: Span): Buffer {
    return this.#data.subarray(start, end);
  }

  /** A string's own bytes, which need not be UTF-8. */
  bytes({ start, end }: Span): Buffer {
    this.#at = start;
    if (this.#uint() === Tag.String) this.#uint();
    return this.#data.subarray(this.#at, end);
  }

  /** The value of an unsigned number, or the id of the object that a pointer points into. */
  number({ start }: Span): number {
    this.#at = start;
    return this.#uint() === Tag.Nil ? 0 : this.#uint();
  }

  /** The ids of the objects that are the values of a map of pointers. */
  mapValues(map: Span): number[] {
    const start = this.#objects.get(this.number(map));
    if (start === undefined) return [];
    this.#at = start;
    const ids: number[] = [];
    if (this.#uint() !== Tag.Map) return ids;
    this.#skipEntries(() => ids.push(this.#skipRef()));
    return ids;
  }

  /** Whether a slice of interfaces begins with one that is not nil. */
  hasFirst({ start }: Span): boolean {
    this.#at = start;
    if (this.#uint() !== Tag.Slice || this.#uint() === 0) return false;
    this.#uint();
    this.#at = this.#objects.get(this.#skipRef()) ?? this.#data.length;
    if (this.#uint() !== Tag.Array || this.#uint() === 0) return false;
    return this.#uint() === Tag.Interface && this.#uint() !== TypeSpec.Nil;
  }

  replace(span: Span, value: Buffer): void {
    this.#edits.push({ ...span, value });
  }

  /** The file with its replacements, as a single chunk. */
  toBuffer(): Buffer {
    const length = Buffer.alloc(4);
    const parts = [];
    let at = 0;
    for (const { start, end, value } of this.#edits.sort((a, b) => a.start - b.start)) {
      parts.push(this.#data.subarray(at, start), value);
      at = end;
    }
    parts.push(this.#data.subarray(at));
    length.writeUInt32BE(parts.reduce((sum, part) => sum + part.length, 0));
    return Buffer.concat([this.#header, length, ...parts]);
  }

  #indexGraph(): void {
    this.#types = [];
    this.#objects = new Map();
    const count = this.#uint();
    while (this.#objects.size < count) {
      if (this.#uint() === Tag.Type) {
        const name = this.#string();
        this.#types.push({
          name,
          fields: Array.from({ length: this.#uint() }, () => this.#string()),
        });
      } else {
        this.#objects.set(this.#uint(), this.#span().start);
      }
    }
  }

  #span(): Span {
    const start = this.#at;
    this.#skip(this.#uint());
    return { start, end: this.#at };
  }

  /** Moves past a value whose tag has been read, and returns that tag. */
  #skip(tag: Tag): Tag {
    if (tag <= Tag.Float64) {
      this.#uint();
    } else if (tag === Tag.Ref) {
      this.#skipRef();
    } else if (tag === Tag.Struct) {
      this.#uint();
      this.#skip(this.#uint());
    } else if (tag === Tag.Multiple) {
      for (let n = this.#uint(); n > 0; n--) this.#skip(this.#uint());
    } else if (tag === Tag.String) {
      this.#skipBytes(this.#uint());
    } else if (tag === Tag.Slice) {
      this.#uint();
      this.#uint();
      this.#skipRef();
    } else if (tag === Tag.Array) {
      // Only the first element of an array or a map carries a tag.
      let element: Tag | undefined;
      for (let n = this.#uint(); n > 0; n--) element = this.#skip(element ?? this.#uint());
    } else if (tag === Tag.Map) {
      this.#skipEntries((valueTag) => this.#skip(valueTag));
    } else if (tag === Tag.Interface) {
      this.#skipTypeSpec();
      this.#skip(this.#uint());
    } else if (tag === Tag.Complex64 || tag === Tag.Complex128) {
      this.#uint();
      this.#uint();
    } else if (tag !== Tag.Nil && tag !== Tag.NoObjects) {
      throw new Error(`It has the unknown tag ${tag} at byte ${this.#at}.`);
    }
    return tag;
  }

  #skipEntries(skipValue: (tag: Tag) => void): void {
    let key: Tag | undefined;
    let value: Tag | undefined;
    for (let n = this.#uint(); n > 0; n--) {
      key = this.#skip(key ?? this.#uint());
      value ??= this.#uint();
      skipValue(value);
    }
  }

  /** A reference is an object's id and then a path into it, of indexes and field names. */
  #skipRef(): number {
    const id = this.#uint();
    const pathLength = this.#uint();
    for (let n = pathLength; n > 0; n--) {
      // A name is announced by its length as a negative number, which zigzag coding makes odd.
      const zigzag = this.#uint();
      if (zigzag % 2 === 1) this.#skipBytes((zigzag + 1) / 2);
    }
    if (pathLength > 0) this.#skipTypeSpec();
    return id;
  }

  #skipTypeSpec(): void {
    const kind: TypeSpec = this.#uint();
    if (kind === TypeSpec.Id || kind === TypeSpec.Array) this.#uint();
    if (kind === TypeSpec.Map) this.#skipTypeSpec();
    if (kind >= TypeSpec.Pointer && kind <= TypeSpec.Map) this.#skipTypeSpec();
  }

  #skipBytes(count: number): void {
    this.#at += count;
  }

  #string(): string {
    const length = this.#uint();
    this.#skipBytes(length);
    return this.#data.toString("utf8", this.#at - length, this.#at);
  }

  /** Reads a varint, less its bits from 49 up. No count has those, but a graph's header has a flag. */
  #uint(): number {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = this.#data[this.#at++];
      if (byte === undefined) throw new Error("It ends too early.");
      if (scale < 2 ** 49) value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
  }
}
