// Light and dark. Gradio follows the system until the visitor chooses.

import { onClick } from "./dom.js";
import { keep, recall } from "./storage.js";

export function startTheme() {
  const { classList } = document.body;
  const chosen = recall("localStorage", "theme");
  if (chosen) classList.toggle("dark", chosen === "dark");
  onClick("#theme", () => keep("localStorage", "theme", classList.toggle("dark") ? "dark" : "light"));
}

export function onThemeChange(listener) {
  new MutationObserver(listener).observe(document.body, { attributeFilter: ["class"] });
}

export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
