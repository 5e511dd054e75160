/** Built on its own, and loaded by the first code block that names a language. */

import { parse } from "sugar-high/core";
import { lang, languages } from "sugar-high/lang";

const COLOURED = new Set(["keyword", "string", "class", "property", "entity", "comment"]);

/** Runs of `[kind, text]` that add up to `text`. Plain text has the kind "". */
export function tokens(text: string, language: string): [string, string][] {
  const id = lang(language);
  const known = languages.find((candidate) => candidate.id === id);
  if (!known) return [["", text]];
  const runs: [string, string][] = [];
  const add = (kind: string, value: string) => {
    const last = runs.at(-1);
    if (last?.[0] === kind) last[1] += value;
    else runs.push([kind, value]);
  };
  for (const line of parse(text, known.config).lines) {
    if (line.index) add("", "\n");
    for (const { type, value } of line.tokens) add(COLOURED.has(type) ? type : "", value);
  }
  // What is shown must be what was written, whatever the highlighter makes of it.
  const joined = runs.map(([, value]) => value).join("");
  return joined.trimEnd() === text.trimEnd() ? runs : [["", text]];
}
