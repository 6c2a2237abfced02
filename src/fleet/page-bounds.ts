// etcd walks all keys of a range to count them, whatever the limit. So a page is sought in a narrow range
// first, and then in ever wider ones. What is remembered here affects only the cost of a read, never its result.
import { LRUCache } from "lru-cache";

interface Seen {
  /** The last key of the first page. */
  firstEnd?: string;
  /** How many letters neighbouring keys have had in common, half a page apart. */
  shared: number;
}

export class PageBounds {
  /** For each prefix that has more than a page of keys. */
  readonly #seen = new LRUCache<string, Seen>({ max: 4096 });

  /** Each range ends with the keys that begin with its stem. Each stem begins the one before, and the last is the prefix. */
  *stems(prefix: string, after: string | undefined): Generator<string> {
    const { firstEnd = "", shared = 0 } = this.#seen.get(prefix) ?? {};
    if (!after && firstEnd) yield firstEnd;
    const near = after || firstEnd;
    let length = Math.min(shared, near.length - 1);
    for (let tries = 0; length > prefix.length; length -= Math.max(1, tries++))
      yield near.slice(0, length);
    yield prefix;
  }

  note(prefix: string, after: string | undefined, keys: string[], limit: number): void {
    const [first, middle, last] = [keys[0], keys[limit >> 1], keys[limit - 1]];
    if (first && middle && last) {
      const firstEnd = after ? this.#seen.get(prefix)?.firstEnd : last;
      this.#seen.set(prefix, {
        firstEnd,
        shared: Math.max(sharedBy(first, middle), sharedBy(middle, last)),
      });
    } else if (!after) this.#seen.delete(prefix);
  }
}

const sharedBy = (one: string, other: string) =>
  one.split("").findIndex((letter, at) => letter !== other[at]);
