import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { sentence } from "../format";
import { store } from "../store";
import { change, tell } from "./actions";
import { Notice } from "./parts";

export type Answers = { (name: string): string; all: (name: string) => string[] };
type Question = {
  title: string;
  body: ComponentChildren;
  /** The button's text. Without it, the dialog only informs. */
  verb?: string;
  danger?: boolean;
  /** It may return a text to tell. If it fails, the dialog stays open and says why. */
  does?: (answers: Answers) => Promise<unknown>;
};

const asked = store<Question | null>(null);
export const ask = (question: Question) => asked.set(question);

export function askFirst(title: string, warning: string, verb: string, does: Question["does"]) {
  ask({ title, body: <p>{warning}</p>, verb, danger: true, does });
}

export function Dialogs() {
  const question = asked.use();
  useEffect(() => () => asked.set(null), []); // The next to sign in must not find it open.
  return question && <Dialog key={question} question={question} />;
}

function Dialog({ question }: { question: Question }) {
  const { title, body, verb, danger, does } = question;
  const element = useRef<HTMLDialogElement>(null);
  const [problem, setProblem] = useState("");
  const [busy, setBusy] = useState(false);
  useLayoutEffect(() => element.current!.showModal(), []);

  async function submit(form: FormData) {
    const answers = (name: string) => String(form.get(name) ?? "");
    answers.all = (name: string) => form.getAll(name).map(String);
    setBusy(true);
    try {
      const outcome = await change(() => does!(answers));
      if (typeof outcome === "string") tell(outcome);
      element.current?.close();
    } catch (error) {
      if (element.current) setProblem(sentence(error));
      else tell(sentence(error), true);
    }
    setBusy(false);
  }

  return (
    <dialog
      ref={element}
      aria-label={title}
      onClose={() => asked.get() === question && asked.set(null)}
    >
      <form
        onSubmit={(event) => {
          event.preventDefault();
          if (!busy) void submit(new FormData(event.currentTarget));
        }}
      >
        <h2>{title}</h2>
        {body}
        {problem && <Notice tone="bad">{problem}</Notice>}
        <div class="row end">
          <button type="button" onClick={() => element.current!.close()}>
            {verb && !busy ? "Cancel" : "Close"}
          </button>
          {verb && (
            <button class={danger ? "primary danger" : "primary"} aria-busy={busy}>
              {verb}
            </button>
          )}
        </div>
      </form>
    </dialog>
  );
}
