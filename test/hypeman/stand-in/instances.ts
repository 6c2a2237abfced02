import { setTimeout } from "node:timers/promises";
import type { InstanceStats, WaitForStateResponse } from "@onkernel/hypeman/resources/instances";
import { commandSchema, createSchema, type Hypervisor } from "./create-request.js";
import { bytesOf, filtered, lookUp, parse } from "./fields.js";
import { usageOf } from "./processes.js";
import {
  badRequest,
  type Call,
  internalError,
  NO_CONTENT,
  notFound,
  type Reply,
  type Routes,
  reply,
} from "./route.js";
import { take } from "./switches.js";
import { type Host, type State, Vm } from "./vm.js";

const UNIT_MS: Record<string, number> = { ms: 1, s: 1000, m: 60_000 };

export class Instances {
  readonly #vms = new Set<Vm>();

  constructor(
    private readonly host: Host,
    private readonly hypervisors: Hypervisor[],
  ) {}

  readonly routes: Routes = {
    "POST /instances": (call) => this.#create(call),
    "GET /instances": ({ query }) => {
      const all = [...this.#vms].map((vm) => vm.describe());
      return reply(filtered(all, query, ["state"]));
    },
    "GET /instances/*": (_, key) => reply(this.find(key).describe()),
    "DELETE /instances/*": async ({ query }, key) => {
      const graceMs =
        query.get("graceful_shutdown") === "false" ? 0 : this.host.switches.stopGraceMs;
      await this.#delete(this.find(key), graceMs);
      return NO_CONTENT;
    },
    "POST /instances/*/start": ({ body }, key) => {
      const command = parse(commandSchema, body);
      return this.change(key, "start", ["Stopped"], (vm) => {
        vm.command = { ...vm.command, ...command };
        return vm.boot();
      });
    },
    "POST /instances/*/stop": (_, key) =>
      this.change(key, "stop", ["Running", "Initializing"], (vm) =>
        vm.stop(this.host.switches.stopGraceMs),
      ),
    "POST /instances/*/standby": (_, key) =>
      this.change(key, "standby", ["Running"], (vm) => vm.standby()),
    "POST /instances/*/restore": (_, key) =>
      this.change(key, "restore", ["Standby"], (vm) => vm.restore()),
    "GET /instances/*/wait": async (call, key) => reply(await wait(this.find(key), call)),
    "GET /instances/*/stats": (_, key) => reply(statsOf(this.find(key))),
  };

  /** Nothing keeps names unique, and one that two instances share finds neither. */
  find(key: string): Vm {
    return lookUp("instance", [...this.#vms], key, notFound("instance"));
  }

  withId(instanceId: string): Vm | undefined {
    return [...this.#vms].find(({ id }) => id === instanceId);
  }

  /** Runs a verb that is allowed only from these states, and answers with the instance. */
  change(key: string, verb: string, from: State[], work: (vm: Vm) => Promise<void>) {
    const vm = this.find(key);
    return vm.inTurn(async () => {
      vm.refuseUnless(verb, ...from);
      await work(vm);
      return reply(vm.describe());
    });
  }

  async close(): Promise<void> {
    await Promise.all([...this.#vms].map((vm) => this.#delete(vm, 0)));
  }

  async #create({ body, request: http }: Call): Promise<Reply> {
    const { hypervisor = this.hypervisors[0], ...request } = parse(createSchema, body);
    if (!hypervisor || !this.hypervisors.includes(hypervisor)) {
      throw internalError("failed to create instance");
    }
    const imageName = await this.host.images.pin(request.image);
    const vm = new Vm(this.host, { ...request, hypervisor }, imageName);
    this.host.volumes.attach(vm.id, request.volumes);
    this.#vms.add(vm);
    await vm.inTurn(() => vm.create());
    if (take(this.host.switches, "dropNextCreateReply")) http.socket.destroy();
    return reply(vm.describe(), 201);
  }

  #delete(vm: Vm, graceMs: number): Promise<void> {
    return vm.inTurn(async () => {
      await vm.delete(graceMs);
      this.#vms.delete(vm);
    });
  }
}

async function wait(vm: Vm, { query, request }: Call): Promise<WaitForStateResponse> {
  const [, count, unit = ""] = /^([\d.]+)(ms|s|m)$/.exec(query.get("timeout") ?? "60s") ?? [];
  const timeoutMs = Number(count) * (UNIT_MS[unit] ?? 0);
  if (!query.has("state") || !timeoutMs) throw badRequest("the state or the timeout is not valid");
  const deadline = performance.now() + timeoutMs;
  while (true) {
    const { state } = vm;
    if (state === query.get("state") || state === "Stopped") return { state, timed_out: false };
    if (performance.now() > deadline || request.socket.destroyed) return { state, timed_out: true };
    await setTimeout(10);
  }
}

function statsOf(vm: Vm): InstanceStats {
  const usage = usageOf(vm.pids());
  const allocated = bytesOf(vm.request.size);
  return {
    ...usage,
    instance_id: vm.id,
    instance_name: vm.name,
    allocated_vcpus: vm.request.vcpus,
    allocated_memory_bytes: allocated,
    memory_utilization_ratio: usage.memory_rss_bytes / allocated,
  };
}
