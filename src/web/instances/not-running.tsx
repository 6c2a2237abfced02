import { type Instance, InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { useRights } from "../session.js";
import { idOf, stateOf } from "../texts.js";
import { act } from "../ui/actions.js";
import { Button, Empty } from "../ui/parts.js";
import { resume } from "./verbs.js";

/** Stands in for a view that only a running instance can fill. */
export function NotRunning({ instance }: { instance: Instance }) {
  const { mayWrite } = useRights();
  const isPaused = instance.state === InstanceState.PAUSED;
  return (
    <Empty>
      <p>
        The instance is {stateOf(instance)}.{" "}
        {isPaused ? "Looking at it does not wake it." : "This view needs it to run."}
      </p>
      {isPaused && mayWrite && (
        <Button kind="primary" onClick={() => act(() => resume(idOf(instance)))}>
          Wake it
        </Button>
      )}
    </Empty>
  );
}
