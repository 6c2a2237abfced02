import { useRights } from "../session.js";
import { ask } from "../ui/actions.js";
import { Button } from "../ui/parts.js";

/** `loss` says what will go. */
export function Removal({
  what,
  loss,
  verb = "Delete",
  run,
}: {
  what: string;
  loss: string;
  verb?: string;
  run(): Promise<unknown>;
}) {
  return (
    useRights().mayWrite && (
      <Button
        kind="danger"
        label={`${verb} ${what}`}
        onClick={() => ask({ title: `${verb} ${what}?`, text: loss, verb, destroys: true, run })}
      >
        {verb}
      </Button>
    )
  );
}

export function Addition({ children, onClick }: { children: string; onClick(): void }) {
  return (
    useRights().mayWrite && (
      <Button kind="primary" onClick={onClick}>
        {children}
      </Button>
    )
  );
}
