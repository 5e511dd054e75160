/** The transcript's flat list, regrouped as a person reads it. */

import type { Item, Source, Text } from "../client/index.js";

/** Brackets a source's number in the text. It is a noncharacter, so no real text needs it. */
const MARK = "\ufdd0";
export const CITATION = /\ufdd0(\d+)\ufdd0/;

export interface Prose {
  type: "prose";
  text: string;
  sources: Source[];
}

export type Part = Prose | Exclude<Item, Text | Source>;

export function beginsTurn(item: Item): boolean {
  return item.type === "user" && !item.steered;
}

/** The items of each turn, for those that begin at `start` or later. */
export function turnsOf(items: readonly Item[], start: number): Item[][] {
  const turns: Item[][] = [];
  for (const item of items.slice(start)) {
    if (beginsTurn(item) || !turns.length) turns.push([]);
    turns.at(-1)?.push(item);
  }
  return turns;
}

/** The index of the turn that begins `count` turns before `end`. */
export function turnsBefore(items: readonly Item[], end: number, count: number): number {
  let index = end;
  for (let left = count; index > 0 && left > 0; ) {
    if (beginsTurn(items[--index] as Item)) left--;
  }
  return index;
}

/** Text and its sources become one piece of Markdown, since a source can fall mid-sentence. */
export function partsOf(items: readonly Item[]): Part[] {
  const parts: Part[] = [];
  let prose: Prose | undefined;
  let cited = new Set<string>();
  for (const item of items) {
    if (item.type !== "text" && item.type !== "source") {
      // Published thinking takes the place of the status line that announced it.
      if (item.type === "thinking" && parts.at(-1)?.type === "activity") parts.pop();
      parts.push(item);
      prose = undefined;
      continue;
    }
    if (!prose) {
      prose = { type: "prose", text: "", sources: [] };
      parts.push(prose);
      cited = new Set();
    }
    if (item.type === "text") {
      prose.text += item.text.replaceAll(MARK, "");
      cited = new Set();
    } else if (!cited.has(item.url ?? item.title)) {
      cited.add(item.url ?? item.title);
      prose.text = cite(prose.text, prose.sources.push(item) - 1);
    }
  }
  return parts;
}

function cite(text: string, index: number): string {
  const said = text.trimEnd();
  const space = text.slice(said.length);
  const mark = ` ${MARK}${index}${MARK}`;
  // On the line of a closing fence or after a table's last cell, it would break or be dropped.
  return /```|~~~|\|$/.test(said.slice(-3)) ? `${said}\n\n${mark}\n\n` : said + mark + space;
}

export function uncited(text: string): string {
  return text.replace(/ ?\ufdd0\d+\ufdd0/g, "");
}
