// Which instances a model may reach, and the settings of those that it makes.
import { ulid } from "ulid";
import { BaristaError, notFound } from "../core/errors.js";
import {
  ErrorReason,
  type Instance,
  InstanceState,
  TtlAction,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Barista, InstanceHandle } from "../sdk/index.js";

const SCOPE_LABEL = "barista.mcp";
/** The instance's own id. A fork that another client makes has its parent's, and so is out of reach. */
const ID_LABEL = "barista.mcp.id";

export interface McpSettings {
  /** The image of a sandbox for which the model names none. */
  image: string;
  /** Servers with the same scope share their sandboxes, also across restarts. */
  scope: string;
  /** Reaches every instance of the project. */
  all: boolean;
  ttlSeconds: number;
  /** If there are any, a new sandbox reaches only these. */
  allowDomains: string[];
}

export class Sandboxes {
  constructor(
    readonly barista: Barista,
    readonly settings: McpSettings,
  ) {}

  /** What makes a new instance this server's, and lets it sleep and wake unnoticed. */
  ownership() {
    const instanceId = ulid();
    const labels = { [SCOPE_LABEL]: this.settings.scope, [ID_LABEL]: instanceId };
    return {
      instanceId,
      labels,
      ttlSeconds: this.settings.ttlSeconds,
      ttlAction: TtlAction.PAUSE,
      wakeOnUse: true,
      awakeWhileBusy: true,
    };
  }

  async list(): Promise<Instance[]> {
    const { all, scope } = this.settings;
    return (await this.barista.list({ labels: all ? {} : { [SCOPE_LABEL]: scope } })).filter((it) =>
      this.#mayReach(it),
    );
  }

  /** One that is out of reach is not told apart from one that is missing. */
  async find(idOrName: string): Promise<{ box: InstanceHandle; instance: Instance }> {
    const box = await this.barista.connect(idOrName.trim()).catch((error) => {
      if (BaristaError.from(error).reason !== ErrorReason.INSTANCE_NOT_FOUND) throw error;
    });
    const instance = await box?.get();
    if (box && instance && this.#mayReach(instance)) return { box, instance };
    throw notFound(
      `There is no sandbox "${idOrName.slice(0, 100)}". Call list_sandboxes to see them, or create_sandbox.`,
    );
  }

  /** Gives one that commands and file calls will work in, whatever state it was in. */
  async use(idOrName: string): Promise<InstanceHandle> {
    const { box, instance } = await this.find(idOrName);
    const { state, policy } = instance;
    if (state === InstanceState.STOPPED || state === InstanceState.CREATED) await box.start();
    else if (!policy?.wakeOnUse && state !== InstanceState.RUNNING) await box.resume();
    return box;
  }

  #mayReach({ spec, state }: Instance): boolean {
    const { all, scope } = this.settings;
    const isOwn = spec?.labels[SCOPE_LABEL] === scope && spec.labels[ID_LABEL] === spec.instanceId;
    return state !== InstanceState.DESTROYED && (all || isOwn);
  }
}
