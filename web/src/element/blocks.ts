/** Turns a growing Markdown text into tokens, at a cost that follows what was added. */

import { Marked, type MarkedToken, type Token, Tokenizer, type Tokens } from "marked";
import remend from "remend";

/** A paragraph longer than this is cut after a line, a sentence or a word, to bound its cost. */
const LONG = 4000;
const PIECE = new RegExp(`^.{${LONG}}(.{0,1000}?(\\n|[.!?] |。)|\\S* )(?=.)`, "s");

// HTML is never markup here, so `List<int>` shows as typed. Tables need `<br>`.
const marked = new Marked({
  breaks: true,
  tokenizer: {
    html: () => undefined,
    tag: () => undefined,
    paragraph(source) {
      const piece = PIECE.exec(this.rules.block.paragraph.exec(source)?.[0] ?? "")?.[0];
      const token = piece && Tokenizer.prototype.paragraph.call(this, piece);
      return token ? Object.assign(token, { raw: piece, cut: true }) : false;
    },
  },
  extensions: [
    {
      // `__init__` and `3*4*5` are code and sums far more often than emphasis.
      name: "literal",
      level: "inline",
      tokenizer(source, before) {
        const inWord = /[a-z\d]/i.test(before.at(-1)?.raw.at(-1) ?? "");
        const raw = (inWord ? /^\*+(?=[a-z\d])/i : /^__\w+__/).exec(source)?.[0];
        return raw ? { type: "text", raw, text: raw } : undefined;
      },
    },
    {
      name: "br",
      level: "inline",
      tokenizer(source) {
        const raw = /^<br ?\/?>/i.exec(source)?.[0];
        return raw ? { type: "br", raw } : undefined;
      },
    },
  ],
});

const MEND = {
  linkMode: "text-only",
  htmlTags: false,
  katex: false,
  singleTilde: false,
  comparisonOperators: false,
} as const;

export class Blocks {
  #text = "";
  /** Blocks that no later text can change. They keep their identity, so views skip them. */
  #frozen: Token[] = [];
  #offset = 0;
  /** The finished items or rows of a list or table that is still open. */
  #held: Tokens.List | Tokens.Table | undefined;
  /** The held table's first two lines, without which its later rows would not parse. */
  #header = "";

  /** The blocks of `text`. While it is `open`, unfinished syntax at its end is closed. */
  read(text: string, open: boolean): Token[] {
    try {
      return this.#read(text.replace(/\r\n?/g, "\n"), open);
    } catch {
      return [{ type: "text", raw: text, text }]; // Deep nesting overflows the lexer's stack.
    }
  }

  #read(source: string, open: boolean): Token[] {
    if (!source.startsWith(this.#text.slice(0, this.#offset + 1))) {
      this.#frozen = [];
      this.#offset = 0;
      this.#hold(undefined);
    }
    this.#text = source;
    const lines = source.lastIndexOf("\n") + 1;
    this.#freeze(source.slice(this.#offset, source.length - lines > LONG ? undefined : lines));
    const rest = source.slice(this.#offset);
    const blocks = [...this.#frozen, ...this.#join(this.#lex(open ? mend(rest) : rest))];
    // A reference link can be defined in any block.
    return !open && blocks.some(({ type }) => type === "def") ? marked.lexer(source) : blocks;
  }

  /** Only whole or long lines decide what is finished: "1" is a paragraph, but "1. a" goes on a list. */
  #freeze(lines: string): void {
    const tokens = this.#lex(lines);
    const last = tokens.findLastIndex(({ type }) => type !== "space");
    const finished = tokens.slice(0, Math.max(last, 0));
    if (finished.length) {
      const joined = this.#join(finished);
      if (!this.#pass(finished.map(({ raw }) => raw).join(""))) return;
      this.#frozen.push(...joined);
      this.#hold(undefined);
    }
    const open = tokens[last] as MarkedToken | undefined;
    if (open?.type === "list" && open.items.length > 1) {
      const items = open.items.slice(0, -1);
      if (this.#pass(items.map(({ raw }) => raw).join(""))) {
        this.#hold(this.#join([{ ...open, items }])[0] as Tokens.List);
      }
    } else if (open?.type === "table" && open.rows.length > 1) {
      const rows = open.rows.slice(0, -1);
      const raw = open.raw.split(/(?<=\n)/, rows.length + 2);
      if (this.#pass(raw.join(""))) {
        this.#hold(this.#join([{ ...open, rows }])[0] as Tokens.Table, raw.slice(0, 2).join(""));
      }
    }
  }

  /** Moves past `raw`, unless the lexer has rewritten it, which would make the offset wrong. */
  #pass(raw: string): boolean {
    const own = raw.slice(this.#header.length);
    if (!this.#text.startsWith(own, this.#offset)) return false;
    this.#offset += own.length;
    return true;
  }

  #hold(token: Tokens.List | Tokens.Table | undefined, header = ""): void {
    this.#held = token;
    this.#header = header;
  }

  #lex(text: string): Token[] {
    return marked.lexer(this.#header + text);
  }

  #join(tokens: Token[]): Token[] {
    const held = this.#held;
    const [first, ...rest] = tokens as MarkedToken[];
    if (held?.type === "list" && first?.type === "list") {
      return [{ ...held, items: [...held.items, ...first.items] }, ...rest];
    }
    if (held?.type === "table" && first?.type === "table") {
      return [{ ...held, rows: [...held.rows, ...first.rows] }, ...rest];
    }
    return held ? [held, ...tokens] : tokens;
  }
}

/** Keeps half-written syntax from showing for a moment and then changing shape. */
function mend(text: string): string {
  const whole = text.replace(/(^|\n)[ \t]*(`{1,2}|[-*+#>=]+ ?|\d+\.? ?)$/, "$1");
  if (marked.lexer(whole).at(-1)?.type === "code") return whole;
  const shown = whole
    // A table's first line is a paragraph until the line of dashes under it is complete.
    .replace(/(^|\n\n)\|[^\n]*(\n[-|: ]*)?$/, "$1")
    // Marks at the very end may open something or close it. Those that close are put back.
    .replace(/[*_~`[\] ]{1,8}$/, "");
  return remend(shown, MEND);
}
