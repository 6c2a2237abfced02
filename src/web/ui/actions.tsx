// Whatever changes something: the dialog that asks first, and the notices that say how it went.
import { type SubmitEvent, useEffect, useRef, useState } from "react";
import { actionsDone } from "../queries.js";
import { Store, useStore } from "../store.js";
import { errorText } from "../texts.js";
import { Button, Problem } from "./parts.js";

const NOTICE_MS = 5000;

export interface Field {
  label: string;
  hint?: string;
  initial?: string;
  isRequired?: boolean;
  type?: "password" | "checkbox" | "textarea";
}

/** An operation fits this. */
type Result = { degraded: string } | unknown;

interface Question<Name extends string = string> {
  title: string;
  text?: string;
  fields?: Record<Name, Field>;
  /** The label of the button that does it. */
  verb: string;
  destroys?: boolean;
  /** A box that is not ticked has the value "". */
  run(values: Record<Name, string>): Promise<Result>;
}

interface Notice {
  id: number;
  text: string;
  tone: "" | "warning" | "problem";
}

const question = new Store<Question | undefined>(undefined);
const notices = new Store<Notice[]>([]);
let noticesMade = 0;

export function ask<Name extends string>(given: Question<Name>): void {
  question.set(given);
}

/** One that reports a problem stays until it is dismissed. */
export function notify(text: string, tone: Notice["tone"] = ""): void {
  const id = noticesMade++;
  notices.set([...notices.value.slice(-3), { id, text, tone }]);
  if (!tone) setTimeout(() => dismiss(id), NOTICE_MS);
}

const dismiss = (id: number) => notices.set(notices.value.filter((it) => it.id !== id));

async function complete(work: () => Promise<Result>): Promise<void> {
  try {
    const degraded = Reflect.get(Object(await work()), "degraded");
    if (degraded) notify(`Done, but ${degraded}.`, "warning");
  } finally {
    actionsDone.set(actionsDone.value + 1);
  }
}

/** For what needs no question. */
export function act(work: () => Promise<Result>): Promise<void> {
  return complete(work).catch((error) => notify(errorText(error), "problem"));
}

export function Overlays() {
  const asked = useStore(question);
  return (
    <>
      {asked && <Dialog key={asked.title} asked={asked} />}
      <div className="notices" role="status">
        {useStore(notices).map(({ id, text, tone }) => (
          <div key={id} className={`notice ${tone}`}>
            <p>{text}</p>
            <Button onClick={() => dismiss(id)}>Dismiss</Button>
          </div>
        ))}
      </div>
    </>
  );
}

function Dialog({ asked }: { asked: Question }) {
  const { title, text, fields = {}, verb, destroys, run } = asked;
  const dialog = useRef<HTMLDialogElement>(null);
  const [{ isBusy, error }, setState] = useState<{ isBusy?: boolean; error?: unknown }>({});
  useEffect(() => dialog.current?.showModal(), []);

  async function submit(event: SubmitEvent<HTMLFormElement>): Promise<void> {
    event.preventDefault();
    const form = new FormData(event.currentTarget);
    const values = Object.fromEntries(
      Object.keys(fields).map((it) => [it, String(form.get(it) ?? "")]),
    );
    setState({ isBusy: true });
    await complete(() => run(values)).then(
      () => dialog.current?.close(),
      // The work goes on if the dialog is closed.
      (error) => (dialog.current ? setState({ error }) : notify(errorText(error), "problem")),
    );
  }

  return (
    <dialog
      ref={dialog}
      aria-labelledby="question"
      onClose={() => question.value === asked && question.set(undefined)}
    >
      <form onSubmit={submit}>
        <h2 id="question">{title}</h2>
        {text && <p>{text}</p>}
        {Object.entries(fields).map(([name, field]) => (
          <Input key={name} name={name} {...field} />
        ))}
        {!!error && <Problem error={error} />}
        <div className="buttons">
          <Button onClick={() => dialog.current?.close()}>{isBusy ? "Hide" : "Cancel"}</Button>
          <button
            type="submit"
            className={destroys ? "primary danger" : "primary"}
            disabled={isBusy}
          >
            {isBusy ? "Working…" : verb}
          </button>
        </div>
      </form>
    </dialog>
  );
}

export function Input({ name, label, hint, initial, isRequired, type }: Field & { name: string }) {
  const id = `field-${name}`;
  const common = {
    id,
    name,
    required: isRequired,
    spellCheck: false,
    autoComplete: "off",
    autoCapitalize: "off",
  };
  const described = { ...common, "aria-describedby": hint && `${id}-hint` };
  return (
    <div className={`field ${type ?? ""}`}>
      <label htmlFor={id}>{label}</label>
      {type === "textarea" ? (
        <textarea {...described} rows={6} defaultValue={initial} />
      ) : (
        <input {...described} type={type} defaultValue={type === "checkbox" ? "yes" : initial} />
      )}
      {hint && <small id={`${id}-hint`}>{hint}</small>}
    </div>
  );
}
