import { channel } from "node:diagnostics_channel";

const milestones = channel("barista:milestone");

/** Tells a profiler that a part of a wake or a pause has just ended. Without one it does nothing. */
export function milestone(name: string): void {
  if (milestones.hasSubscribers) milestones.publish(name);
}
