import { Counter, collectDefaultMetrics, Gauge, Histogram, Registry } from "prom-client";
import { hasEnded } from "../core/states.js";
import {
  ErrorReason,
  EventType,
  InstanceState,
  InstanceStateSchema,
  WakeKind,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Standbys } from "../instances/standbys.js";
import type { Journal } from "../journal/journal.js";
import { outcomeOf } from "./outcome.js";

/** From a quick step to a long pull, in seconds. */
const buckets = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300];

interface Needs {
  journal: Journal;
  standbys: Standbys;
}

/** The node's metrics. Every label's values come from the code, and none from a client or guest. */
export function collectMetrics({ journal, standbys }: Needs, droppedLines: () => number): Registry {
  const registry = new Registry();
  const registers = [registry];
  collectProcessMetrics(registry);

  new Gauge({
    name: "barista_instances",
    help: "Instances in each state.",
    labelNames: ["state"],
    registers,
    collect() {
      for (const { number } of InstanceStateSchema.values.slice(1)) {
        this.set({ state: String(InstanceState[number]) }, journal.read.countInstances(number));
      }
    },
  });
  new Gauge({
    name: "barista_standby_instances",
    help: "Paused instances whose frozen sandbox is kept.",
    registers,
    collect() {
      this.set(standbys.ids().length);
    },
  });
  new Counter({
    name: "barista_log_lines_dropped_total",
    help: "Log lines that stderr did not take.",
    registers,
    collect() {
      this.reset();
      this.inc(droppedLines());
    },
  });

  const operations = new Histogram({
    name: "barista_operation_duration_seconds",
    help: "The time from the acceptance of an operation to its end.",
    labelNames: ["kind", "result"],
    buckets,
    registers,
  });
  const steps = new Histogram({
    name: "barista_step_duration_seconds",
    help: "The time that each finished step took, counted when its operation ends.",
    labelNames: ["kind", "step"],
    buckets,
    registers,
  });
  const wakes = new Histogram({
    name: "barista_wake_duration_seconds",
    help: "The time that each finished resume took, by where it found the memory.",
    labelNames: ["kind"],
    buckets,
    registers,
  });
  const failures = new Counter({
    name: "barista_operation_failures_total",
    help: "Operations that failed.",
    labelNames: ["kind", "reason"],
    registers,
  });
  journal.on("operation", (operation) => {
    // A report of progress is no change in the journal, and may come after the end.
    if (!hasEnded(operation) || operation.progress) return;
    const { kind, error } = operation;
    const { result, durationMs } = outcomeOf(operation);
    operations.observe({ kind, result }, durationMs / 1000);
    if (kind === "resume" && operation.wakeKind) {
      wakes.observe({ kind: WakeKind[operation.wakeKind].toLowerCase() }, durationMs / 1000);
    }
    if (error) failures.inc({ kind, reason: ErrorReason[error.reason] });
    for (const step of operation.steps.filter(({ done }) => done)) {
      steps.observe({ kind, step: step.name }, step.durationMs / 1000);
    }
  });

  const degradations = new Counter({
    name: "barista_degradations_total",
    help: "Results that fell short of what was asked for.",
    registers,
  });
  journal.on("event", ({ type }) => type === EventType.DEGRADATION && degradations.inc());
  return registry;
}

function collectProcessMetrics(register: Registry): void {
  // Sampling the event loop would wake an idle node 100 times a second. The lag that is measured at
  // each scrape stays, and the figures that come from sampling go.
  collectDefaultMetrics({ register, eventLoopMonitoringPrecision: 60_000 });
  for (const { name } of register.getMetricsAsArray()) {
    if (/^nodejs_eventloop_lag_\w+_seconds$/.test(name)) register.removeSingleMetric(name);
  }
}
