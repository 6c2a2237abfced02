import { timestampMs } from "@bufbuild/protobuf/wkt";
import { useState } from "react";
import { durationText, stopReasonText } from "../../core/texts.js";
import {
  type Event,
  EventType,
  type Instance,
  InstanceState as State,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { type Query, useRepeated } from "../queries.js";
import { rpc } from "../session.js";
import { idOf, timeText } from "../texts.js";
import { Empty, Loaded } from "../ui/parts.js";

const MAX_EVENTS = 3000;
const WAKES: Record<string, string> = {
  standby: "from standby",
  disk: "from disk",
  cold_boot: "with a cold boot",
};

export function Timeline({ instance }: { instance: Instance }) {
  const instanceId = idOf(instance);
  const [query, setQuery] = useState<Query<Event[]>>({});
  useRepeated(instanceId, 2000, async (signal) => {
    let [events, isNew] = [[] as Event[], true];
    const timer = setInterval(() => {
      if (!isNew) return;
      [events, isNew] = [events.slice(-MAX_EVENTS), false];
      setQuery({ data: [...events] });
    }, 250);
    try {
      for await (const event of rpc.watchEvents({ instanceId, fromOldest: true }, { signal }))
        isNew = (event.type !== EventType.OPERATION_PROGRESS && events.push(event) > 0) || isNew;
    } catch (error) {
      if (!signal.aborted) setQuery({ error });
    } finally {
      clearInterval(timer);
    }
  });
  return <Loaded query={query}>{(events) => <Moments events={events} />}</Loaded>;
}

function Moments({ events }: { events: Event[] }) {
  const byOperation = Map.groupBy(events, ({ opId }) => opId);
  const moments = events.flatMap((event) => {
    const told = tell(event, event.opId ? (byOperation.get(event.opId) ?? []) : []);
    return told ? { ...told, event } : [];
  });
  if (moments.length === 0) return <Empty>Nothing has happened lately.</Empty>;
  return (
    <ol className="card timeline">
      {moments.reverse().map(({ tone, title, detail, event }) => (
        <li key={event.cursor} className={tone}>
          <strong>{title}</strong>
          <small>{timeText(event.at)}</small>
          {detail && <p>{detail}</p>}
        </li>
      ))}
    </ol>
  );
}

/** `siblings` are the events of the same operation. */
function tell({ type, state, message, at, stopReason }: Event, siblings: Event[]) {
  if (type === EventType.DEGRADATION) return { tone: "held", title: "Warning", detail: message };
  if (type === EventType.EPOCH_ROTATED)
    return { tone: "created", title: "Came to this node", detail: message };
  if (type !== EventType.STATE_CHANGED) return undefined;
  const messageOf = (...types: EventType[]) =>
    siblings.find((it) => types.includes(it.type))?.message;
  const [first] = siblings;
  const took =
    first?.at && at ? ` in ${durationText(timestampMs(at) - timestampMs(first.at))}` : "";
  const passed = (wanted: State) => siblings.some((it) => it.state === wanted);
  const cause = `Cause: ${messageOf(EventType.WAKE_FIRED, EventType.TTL_WARNING, EventType.IDLE_FIRED) ?? "a request"}`;
  const tone = State[state].toLowerCase();
  switch (state) {
    case State.RUNNING: {
      const restored = messageOf(EventType.RESTORED);
      if (passed(State.CHECKPOINTING)) return { tone, title: "Ran on after a checkpoint" };
      if (restored)
        return {
          tone,
          title: `Woke ${WAKES[/from=(\w+)/.exec(restored)?.[1] ?? ""] ?? ""}${took}`,
          detail: cause,
        };
      return passed(State.STARTING) || passed(State.RESUMING)
        ? { tone, title: `Started${took}`, detail: cause }
        : { tone, title: "Ran on" };
    }
    case State.PAUSED:
      return passed(State.PAUSING)
        ? { tone, title: `Fell asleep${took}`, detail: cause }
        : { tone, title: "Stayed asleep" };
    case State.STOPPED:
      return { tone, title: "Stopped", detail: stopReasonText(stopReason) };
    case State.CREATED:
    case State.FAILED:
    case State.DESTROYED:
      return { tone, title: tone.replace(/^./, (it) => it.toUpperCase()), detail: message };
    default:
      return undefined;
  }
}
