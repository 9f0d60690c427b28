import { SquareTerminal } from "lucide-preact";
import { useEffect, useState } from "preact/hooks";
import { useLocation } from "wouter-preact";
import { call } from "./api";
import { sentence } from "./format";
import { SESSION, queries } from "./queries";
import { Field, Notice, useTitle } from "./ui/parts";

export function SignIn() {
  const [path, go] = useLocation();
  const [problem, setProblem] = useState("");
  const [busy, setBusy] = useState(false);
  useTitle("Sign in");

  async function signIn(proof: { key: string } | { link: string }) {
    setBusy(true);
    try {
      await call("POST", SESSION, proof);
      const resetting = queries.resetQueries(); // What the last sign-in saw must go.
      if (path === "/sign-in") go("/sandboxes", { replace: true });
      await resetting;
    } catch (error) {
      setProblem(sentence(error));
    }
    setBusy(false);
  }

  useEffect(() => {
    function followLink() {
      const link = location.hash.slice(1);
      if (path !== "/sign-in" || !link) return;
      history.replaceState(null, "", path);
      void signIn({ link });
    }
    followLink();
    addEventListener("hashchange", followLink);
    return () => removeEventListener("hashchange", followLink);
  }, [path]);

  return (
    <main class="sign-in">
      <form
        class="card"
        onSubmit={(event) => {
          event.preventDefault();
          void signIn({ key: String(new FormData(event.currentTarget).get("key")) });
        }}
      >
        <div class="brand">
          <SquareTerminal aria-hidden /> e2b-compat
        </div>
        <h1>Sign in to the console</h1>
        <Field label="API key" name="key" type="password" placeholder="e2b_…" required autofocus />
        {problem && <Notice tone="bad">{problem}</Notice>}
        <button class="primary" disabled={busy}>
          Sign in
        </button>
        <p class="muted">
          Do you run this server? <code>e2b-compat console</code> prints a link that signs you in as
          its operator.
        </p>
      </form>
    </main>
  );
}
