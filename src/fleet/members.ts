// Which nodes the fleet has. A node is alive for as long as its lease in etcd is.
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { LRUCache } from "lru-cache";
import type { StoreKey } from "../bucket/store-key.js";
import { type Member, MemberSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import { allIn, type Etcd, type Pair } from "./etcd.js";

const FRESH_MS = 500;

export const nodeIdOf = ({ info }: Member) => info?.nodeId ?? "";
export const addressOf = ({ info }: Member) => info?.fleet?.advertise ?? "";

export class Members {
  #lease = 0n;
  #announced = Buffer.alloc(0);
  readonly #recent = new LRUCache<string, Member>({ max: 4096, ttl: FRESH_MS });

  constructor(
    private readonly etcd: Etcd,
    private readonly key: StoreKey,
    private readonly lostAfterSeconds: number,
  ) {}

  /** Keeps this node alive. It gives true if it had been lost, or has just started. */
  async renew(nodeId: string): Promise<boolean> {
    if (this.#lease && (await this.etcd.renewLease(this.#lease))) return false;
    const lease = await this.etcd.grantLease(this.lostAfterSeconds);
    await this.etcd.commit([], [[`alive/${nodeId}`, new Uint8Array(), lease]]);
    this.#lease = lease;
    this.#announced = Buffer.alloc(0);
    return true;
  }

  async announce(self: Member): Promise<void> {
    const [key, bytes] = [`nodes/${nodeIdOf(self)}`, Buffer.from(toBinary(MemberSchema, self))];
    if (bytes.equals(this.#announced)) return;
    await this.etcd.commit([], [[key, this.key.seal(key, bytes)]]);
    this.#announced = bytes;
  }

  /** That a node is alive may be half a second old. That it is lost is never so. */
  async get(nodeId: string): Promise<Member | undefined> {
    const recent = this.#recent.get(nodeId);
    if (recent) return recent;
    const [pair, alive] = await this.etcd.get([`nodes/${nodeId}`, `alive/${nodeId}`]);
    const member = pair && this.#decode(pair, !alive);
    if (alive) this.#recent.set(nodeId, member);
    return member;
  }

  /** A lost node is listed until it has no instances. */
  async all(): Promise<Member[]> {
    const [alive, members] = [new Set<string>(), [] as Member[]];
    for await (const { key } of allIn(this.etcd, "alive/"))
      alive.add(key.replace("alive/", "nodes/"));
    for await (const pair of allIn(this.etcd, "nodes/")) {
      const member = this.#decode(pair, !alive.has(pair.key));
      if (
        !member.isLost ||
        (await this.etcd.range(`owned/${nodeIdOf(member)}/existing/`, 1)).length > 0
      )
        members.push(member);
    }
    return members;
  }

  #decode({ key, value }: Pair, isLost: boolean): Member {
    return { ...fromBinary(MemberSchema, this.key.open(key, value)), isLost };
  }
}
