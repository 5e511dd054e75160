import { html } from "lit";
import { guard } from "lit/directives/guard.js";
import { until } from "lit/directives/until.js";
import { batches } from "./parts.js";

const LINES_PER_CHUNK = 100;
const MAX_CHUNK_CHARS = 20_000;

let highlighter: typeof import("../highlight.js") | undefined;
let loading: Promise<unknown> | undefined;

/** Highlighted code. It goes in chunks, so that a long block redoes only its end as it grows. */
export function code(text: string, language: string): unknown {
  const chunks = batches(text.split("\n"), LINES_PER_CHUNK).map((lines) => `${lines.join("\n")}\n`);
  return chunks.map((chunk) =>
    guard([chunk, language], () => html`<span class="chunk">${colour(chunk, language)}</span>`),
  );
}

function colour(text: string, language: string): unknown {
  if (!language || text.length > MAX_CHUNK_CHARS) return text;
  const spans = () =>
    highlighter
      ?.tokens(text, language)
      .map(([kind, value]) => (kind ? html`<span class="t-${kind}">${value}</span>` : value)) ??
    text;
  if (highlighter) return spans();
  loading ??= import("../highlight.js").then(
    (module) => {
      highlighter = module;
    },
    () => {
      loading = undefined; // The code stays readable, and the next block tries again.
    },
  );
  return until(loading.then(spans), text);
}
