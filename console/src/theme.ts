import { store } from "./store";

export type Theme = "light" | "dark";
const system = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = (): Theme => (system.matches ? "dark" : "light");
export const theme = store<Theme>("light");

export function applyTheme() {
  const chosen = localStorage.getItem("theme");
  const shown = chosen === "light" || chosen === "dark" ? chosen : systemTheme();
  document.documentElement.dataset.theme = shown;
  theme.set(shown);
}

/** Going back to the system's theme also follows its later changes. */
export function toggleTheme() {
  const next = theme.get() === "dark" ? "light" : "dark";
  if (next === systemTheme()) localStorage.removeItem("theme");
  else localStorage.setItem("theme", next);
  applyTheme();
}

system.addEventListener("change", applyTheme);
