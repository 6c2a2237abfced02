// Where an instance goes.
import { type Member, SubstrateHealth } from "../gen/barista/node/v1alpha1/node_pb.js";

export interface Demand {
  /** Empty means any. */
  runtime: string;
  /** Empty for an instance without paused memory. */
  cpuClass: string;
  /** 0 for an instance that is not about to run. */
  memMib: bigint;
}

const roomOn = ({ info }: Member) => info?.allocatableResources?.memMib ?? 0n;

/** Why the node cannot take the instance, if it cannot. */
export function obstacleOn(
  member: Member,
  { runtime, cpuClass, memMib }: Demand,
): string | undefined {
  const { info, isLost, isDrained } = member;
  const isOffered = info?.runtimes.some(
    (it) => (!runtime || it.name === runtime) && it.health !== SubstrateHealth.UNREACHABLE,
  );
  if (isLost) return "it is lost";
  if (isDrained) return "it has been drained";
  if (!isOffered) return `it lacks the ${runtime} runtime`;
  if (cpuClass && cpuClass !== info?.cpuClass) return "its processor is of another class";
  if (roomOn(member) < memMib)
    return `it has ${roomOn(member)} MiB of memory left, and the instance needs ${memMib}`;
  // Its disk must be able to take a pause.
  if ((info?.allocatableResources?.diskMib ?? 0n) < memMib) return "its disk is full";
  return undefined;
}

/** The roomier of two that fit, taken at random, so that nodes which choose at once do not all choose alike. */
export function choose(
  members: Member[],
  demand: Demand,
  random = Math.random,
): Member | undefined {
  const fitting = members.filter((it) => !obstacleOn(it, demand));
  const take = () => fitting.splice(Math.floor(random() * fitting.length), 1)[0];
  const [one, other] = [take(), take()];
  return one && other && roomOn(other) > roomOn(one) ? other : one;
}
