import { Copy, X } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { sentence } from "../format";
import { queries } from "../queries";
import { store } from "../store";

type Toast = { text: string; failed: boolean };
const SHOWN_MS = 5000;
const toasts = store<Toast[]>([]);
const dismiss = (toast: Toast) => toasts.set(toasts.get().filter((each) => each !== toast));

export function tell(text: string, failed = false) {
  const toast = { text, failed };
  toasts.set([...toasts.get().slice(-2), toast]);
  if (!failed) setTimeout(() => dismiss(toast), SHOWN_MS);
}

export function Toasts() {
  return (
    <div class="toasts" aria-live="polite">
      {toasts.use().map((toast) => (
        <div key={toast} class={`toast ${toast.failed ? "bad" : ""}`}>
          <span>{toast.text}</span>
          <button class="quiet" aria-label="Dismiss" onClick={() => dismiss(toast)}>
            <X aria-hidden />
          </button>
        </div>
      ))}
    </div>
  );
}

/** Make a change, and then load again all that is shown. */
export async function change<T>(work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } finally {
    void queries.invalidateQueries();
  }
}

type Props = {
  does: () => unknown;
  children: ComponentChildren;
  label?: string;
  primary?: boolean;
  danger?: boolean;
  quiet?: boolean;
};

/** A button that waits for what it does, and tells of a failure. */
export function Action({ does, label, children, ...looks }: Props) {
  const [busy, setBusy] = useState(false);
  async function run() {
    if (busy) return; // Not `disabled`, which would drop the keyboard's focus.
    setBusy(true);
    try {
      await does();
    } catch (error) {
      tell(sentence(error), true);
    }
    setBusy(false);
  }
  const classes = Object.entries(looks).flatMap(([name, isSet]) => (isSet ? [name] : []));
  return (
    <button
      type="button"
      class={classes.join(" ")}
      aria-label={label}
      title={label}
      aria-busy={busy}
      onClick={run}
    >
      {children}
    </button>
  );
}

export function Copyable({ text, label }: { text: string; label: string }) {
  const copy = () => navigator.clipboard.writeText(text).then(() => tell("Copied."));
  return (
    <div class="copyable">
      <pre tabIndex={0}>{text}</pre>
      <Action quiet label={`Copy ${label}`} does={copy}>
        <Copy aria-hidden />
      </Action>
    </div>
  );
}
