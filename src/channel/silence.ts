// A stream may be silent for ever, so pings are what tells a quiet guest agent from a stuck one.

const PING_GAP_MS = 5000;
const MOST_SILENT_MS = 20_000;
/** gVisor gives the agent no more time than any other process, so hundreds of busy ones can keep it silent. */
const MOST_STARVED_MS = 120_000;
/** A sandbox that uses this much of one processor counts as busy. */
const BUSY_SHARE = 0.25;

export interface Pinged {
  /** Calls back when the agent has answered. */
  ping(onAnswer: () => void): void;
  /** The guest stands still, and so is not held to its pings. */
  isFrozen(): boolean;
  /** The processor time that the sandbox has used. */
  cpuSeconds(): Promise<number>;
}

/** Reports an agent that has been silent for too long, once. The function that it returns ends the watch. */
export function watchSilence(guest: Pinged, onSilent: (seconds: number) => void): () => void {
  /** Unset while no ping is waiting for its answer. */
  let silence: { ms: number; cpuSeconds?: number; isBusy?: boolean } | undefined;

  function look(): void {
    if (guest.isFrozen()) return;
    if (!silence) {
      silence = { ms: 0 };
      guest.ping(() => {
        silence = undefined;
      });
      return;
    }
    silence.ms += PING_GAP_MS;
    if (silence.ms >= (silence.isBusy ? MOST_STARVED_MS : MOST_SILENT_MS)) {
      clearInterval(timer);
      onSilent(silence.ms / 1000);
      return;
    }
    void measure(silence);
  }

  async function measure(of: NonNullable<typeof silence>): Promise<void> {
    const cpuSeconds = await guest.cpuSeconds().catch(() => undefined);
    if (cpuSeconds === undefined) return;
    // A sandbox may idle for a moment on its way out of a crowd, so one busy spell is enough.
    of.isBusy ||= cpuSeconds - (of.cpuSeconds ?? cpuSeconds) > (BUSY_SHARE * PING_GAP_MS) / 1000;
    of.cpuSeconds = cpuSeconds;
  }

  const timer = setInterval(look, PING_GAP_MS).unref();
  return () => clearInterval(timer);
}
