// What the proxy knows of each instance.
import { create } from "@bufbuild/protobuf";
import { timestampNow } from "@bufbuild/protobuf/wkt";
import { LRUCache } from "lru-cache";
import { messageOf } from "../../core/errors.js";
import { required } from "../../core/required.js";
import type { InstanceRules } from "../../gen/barista/egress/v1/egress_pb.js";
import {
  type Destination,
  DestinationSchema,
  Outcome,
} from "../../gen/barista/node/v1alpha1/network_pb.js";
import { Refusal, type Rules } from "./route.js";

const MAX_DESTINATIONS = 256;
const MAX_LOOKED_UP = 1024;
/** How many instances' histories are kept. A node may have far more that sleep. */
const MAX_HISTORIES = 2048;
const MAX_REASON_LENGTH = 600;

export type Where = Pick<Destination, "name" | "address" | "port" | "protocol">;

export interface OpenConnection {
  openedNs: bigint;
  /** Ends the connection if the instance's present rules would not have led to it. */
  review(): Promise<void>;
  end(): void;
}

interface History {
  destinations: LRUCache<string, Destination>;
  /** The names that the instance has looked up, by the addresses that it was given. */
  names: LRUCache<string, string>;
}

export class Guest {
  readonly connections = new Set<OpenConnection>();
  openQuestions = 0;
  openRequests = 0;
  openDials = 0;

  constructor(
    public rules: Rules,
    private readonly histories: LRUCache<string, History>,
  ) {}

  noteLookup(address: string, name: string): void {
    this.#history().names.set(address, name);
  }

  nameOf(address: string): string {
    return this.#history().names.get(address) ?? "";
  }

  note({ name, address, port, protocol }: Where, outcome: Outcome, reason = ""): void {
    const { destinations } = this.#history();
    // A name's addresses change all the time, and would crowd the list.
    const key = [name || address, port, protocol, outcome].join();
    const count = (destinations.get(key)?.count ?? 0n) + 1n;
    const seen = {
      outcome,
      reason: reason.slice(0, MAX_REASON_LENGTH),
      count,
      lastAt: timestampNow(),
    };
    destinations.set(key, create(DestinationSchema, { name, address, port, protocol, ...seen }));
  }

  noteFailure(where: Where, error: unknown): void {
    this.note(where, error instanceof Refusal ? Outcome.REFUSED : Outcome.FAILED, messageOf(error));
  }

  #history(): History {
    const { instanceId } = this.rules;
    const history = this.histories.get(instanceId) ?? {
      destinations: new LRUCache({ maxSize: MAX_DESTINATIONS, sizeCalculation: () => 1 }),
      names: new LRUCache({ maxSize: MAX_LOOKED_UP, sizeCalculation: () => 1 }),
    };
    this.histories.set(instanceId, history);
    return history;
  }
}

/** The instances whose traffic the proxy takes. It serves no other address. */
export class Guests {
  #byAddress = new Map<string, Guest>();
  readonly #histories = new LRUCache<string, History>({ max: MAX_HISTORIES });

  at(address = ""): Guest | undefined {
    return this.#byAddress.get(address);
  }

  async configure(all: InstanceRules[]): Promise<void> {
    const earlier = this.#byAddress;
    const reviews: Promise<void>[] = [];
    this.#byAddress = new Map();
    for (const given of all) {
      const rules = { ...given, network: required(given.network, "an instance's network") };
      const known = earlier.get(rules.address);
      const guest =
        known?.rules.instanceId === rules.instanceId ? known : new Guest(rules, this.#histories);
      const hasChanged = JSON.stringify(guest.rules) !== JSON.stringify(rules);
      guest.rules = rules;
      if (hasChanged) reviews.push(...Array.from(guest.connections, (it) => it.review()));
      this.#byAddress.set(rules.address, guest);
    }
    for (const [address, guest] of earlier) {
      if (this.at(address) !== guest) for (const connection of guest.connections) connection.end();
    }
    await Promise.all(reviews);
  }

  cut(instanceId: string, beforeNs: bigint): void {
    const guest = [...this.#byAddress.values()].find(
      ({ rules }) => rules.instanceId === instanceId,
    );
    for (const connection of guest?.connections ?? []) {
      if (connection.openedNs < beforeNs) connection.end();
    }
  }

  countConnections(): number {
    return [...this.#byAddress.values()].reduce((sum, it) => sum + it.connections.size, 0);
  }

  destinationsOf(instanceId: string): Destination[] {
    return [...(this.#histories.get(instanceId)?.destinations.values() ?? [])].reverse();
  }
}
