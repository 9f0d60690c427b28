import { QueryClientProvider } from "@tanstack/preact-query";
import { render } from "preact";
import { queries } from "./queries";
import { SessionGate } from "./session";
import { Shell } from "./Shell";
import "./styles/index.css";
import { applyTheme } from "./theme";

applyTheme();
render(
  <QueryClientProvider client={queries}>
    <SessionGate>
      <Shell />
    </SessionGate>
  </QueryClientProvider>,
  document.body,
);
