/** What a test can change while the stand-in runs. Each `…Next…` switch clears itself when used. */
export interface Switches {
  /** The `server.version` of /capabilities. Without one that route is a 404, as on older servers. */
  version: string | undefined;
  /** How long each passing state lasts after a boot, a restore or a capture. The default is 30. */
  settleMs: number;
  /** How long an entrypoint has to end before the power is cut. The default is 5000. */
  stopGraceMs: number;
  /** Whether a capture answers 501. */
  withoutSnapshots: boolean;
  /** The daemon goes down in place of its answer to the next call of this verb, such as "standby". */
  diesAfter?: string;
  /** While this is set, a VM whose VMM was killed is Unknown, as with a socket left behind. */
  keepsStaleSockets: boolean;
  /** A snapshot's restore answers 500, after it has emptied the instance's folder. */
  failNextCopyBack: boolean;
  /** Whether any token, or none, is accepted. */
  withoutAuthentication: boolean;
  /** A create or a start answers 500. The instance stays, Stopped, and keeps its volumes. */
  failNextBoot: boolean;
  /** A restore of either kind answers 500, and the instance stays in Standby. */
  failNextRestore: boolean;
  /** An instance is created and booted, and then the connection is cut. */
  dropNextCreateReply: boolean;
  /** An image ends as `failed` and names no cause, as on a host that lacks mkfs.erofs. */
  failNextConversion: boolean;
}

export function defaultSwitches(): Switches {
  return {
    version: "0.17.0",
    settleMs: 30,
    stopGraceMs: 5000,
    withoutSnapshots: false,
    keepsStaleSockets: false,
    failNextCopyBack: false,
    withoutAuthentication: false,
    failNextBoot: false,
    failNextRestore: false,
    dropNextCreateReply: false,
    failNextConversion: false,
  };
}

/** Reads a switch that works once. */
export function take(switches: Switches, name: keyof Switches & `${string}Next${string}`): boolean {
  const wasSet = switches[name];
  switches[name] = false;
  return wasSet;
}
