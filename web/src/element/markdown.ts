/**
 * Markdown as Lit templates. No HTML string is ever made, so there is nothing to sanitise, and
 * an update touches only the nodes that changed.
 */

import { html, noChange, nothing } from "lit";
import { AsyncDirective, directive } from "lit/async-directive.js";
import { guard } from "lit/directives/guard.js";
import type { MarkedToken, Token, Tokens } from "marked";
import type { Source } from "../client/index.js";
import { Blocks } from "./blocks.js";
import { code } from "./code.js";
import { batches, copyButton, link } from "./parts.js";
import { CITATION, uncited } from "./turns.js";
import type { Words } from "./words.js";

const CHARS_PER_FRAME = 1500;
const MAX_DEPTH = 24;
const ROWS_PER_TABLE = 100;

interface Scope {
  words: Words;
  sources: Source[];
}

/** A long text that arrives at once is spread over frames, so the page keeps responding. */
class Markdown extends AsyncDirective {
  #blocks = new Blocks();
  #shown = 0;
  #frame: number | undefined;
  #again: () => unknown = () => nothing;

  render(text: string, open: boolean, scope: Scope): unknown {
    this.#again = () => this.render(text, open, scope);
    if (this.#frame) return noChange;
    this.#shown = Math.min(text.length, this.#shown + CHARS_PER_FRAME);
    const behind = this.#shown < text.length;
    if (behind) this.#nextFrame();
    const blocks = this.#blocks.read(text.slice(0, this.#shown), open || behind);
    return html`<div class="prose" part="answer" aria-busy=${open || behind}>${each(blocks, scope, (block) => view(block, scope))}</div>`;
  }

  override reconnected(): void {
    this.#nextFrame();
  }

  #nextFrame(): void {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = undefined;
      if (this.isConnected) this.setValue(this.#again());
    });
  }
}

export const markdown = directive(Markdown);

function each<T>(parts: T[], scope: Scope, render: (part: T) => unknown) {
  return parts.map((part) => guard([part, scope.words], () => render(part)));
}

function view(anyToken: Token, scope: Scope, depth = 0): unknown {
  if (depth > MAX_DEPTH) return anyToken.raw;
  const token = anyToken as MarkedToken;
  const all = (tokens: Token[]) => tokens.map((child) => view(child, scope, depth + 1));
  switch (token.type) {
    case "paragraph":
      return html`<p dir="auto" class=${"cut" in token ? "cut" : nothing}>${all(token.tokens)}</p>`;
    case "heading":
      // The page's own heading is level 1.
      return html`<div role="heading" aria-level=${Math.max(token.depth, 2)} class="h${token.depth}" dir="auto">${all(token.tokens)}</div>`;
    case "blockquote":
      return html`<blockquote dir="auto">${all(unmarked(token.tokens))}</blockquote>`;
    case "list": {
      const items = each(
        token.items,
        scope,
        (item) =>
          html`<li class=${item.task ? "task" : nothing}>${all(unmarked(item.tokens))}</li>`,
      );
      return token.ordered
        ? html`<ol dir="auto" start=${token.start}>${items}</ol>`
        : html`<ul dir="auto">${items}</ul>`;
    }
    case "checkbox":
      return html`<input type="checkbox" disabled .checked=${token.checked} aria-label=${scope.words.done}>`;
    case "table":
      return table(token, scope);
    case "code": {
      const language = token.lang?.split(/\s/)[0] ?? "";
      const text = uncited(token.text);
      return html`<div class="code" dir="ltr"><div class="bar"><span>${uncited(language)}</span>${copyButton(scope.words, scope.words.copyCode, () => text)}</div><pre tabindex="0"><code>${code(text, language)}</code></pre></div>`;
    }
    case "hr":
      return html`<hr>`;
    case "br":
      return html`<br>`;
    case "strong":
      return html`<strong>${all(token.tokens)}</strong>`;
    case "em":
      return html`<em>${all(token.tokens)}</em>`;
    case "del":
      // One tilde means "about" far more often than it strikes text out.
      return token.raw.startsWith("~~")
        ? html`<del>${all(token.tokens)}</del>`
        : ["~", all(token.tokens), "~"];
    case "codespan":
      return html`<code>${uncited(token.text)}</code>`;
    case "link":
      return link(
        token.autolink ? token.href : decode(token.href),
        token.autolink ? token.text : all(token.tokens),
        token.title,
      );
    case "image":
      // Loading it would send its address, and whatever is hidden in that, to another site.
      return link(decode(token.href), decode(token.text) || token.href, token.title);
    case "text":
      return token.tokens ? all(token.tokens) : cited(decode(token.text), scope);
    case "escape":
      return token.text;
    default:
      return nothing;
  }
}

/** Drops a nested paragraph's own direction, which would hide its text from its container's. */
function unmarked(tokens: Token[]): Token[] {
  const [first, ...rest] = tokens;
  return first?.type === "paragraph" ? [{ ...first, type: "text" }, ...rest] : tokens;
}

function table({ header, rows }: Tokens.Table, scope: Scope) {
  const content = (cell: Tokens.TableCell) => cell.tokens.map((token) => view(token, scope));
  const row = (cells: Tokens.TableCell[]) =>
    html`<tr>${cells.map((cell) => html`<td class=${cell.align ?? nothing}>${content(cell)}</td>`)}</tr>`;
  // A browser lays a whole table out again for each new row, so a long one repeats its header.
  return batches(rows, ROWS_PER_TABLE).map(
    (batch) =>
      html`<div class="table" tabindex="0" role="group" aria-label=${scope.words.table}><table dir="auto"><thead><tr>${header.map(
        (cell) => html`<th class=${cell.align ?? nothing}>${content(cell)}</th>`,
      )}</tr></thead><tbody>${each(batch, scope, row)}</tbody></table></div>`,
  );
}

function cited(text: string, { sources }: Scope): unknown {
  if (!sources.length) return text;
  return text.split(CITATION).map((piece, index) => {
    const source = sources[Number(piece)];
    if (index % 2 === 0) return piece;
    if (!source) return nothing;
    const { url = "", title } = source;
    const site = URL.canParse(url) && new URL(url).hostname.replace(/^www\./, "");
    return html`<cite title=${title}>${link(url, site || title, title)}</cite>`;
  });
}

/** The lexer leaves character references, such as `&copy;`, for an HTML parser to resolve. */
function decode(text: string): string {
  return text.replace(/&#?\w+;/g, (reference) => {
    let known = references.get(reference);
    if (known === undefined) {
      // In an attribute, as in Markdown, `&copyright;` is not `©right;`.
      const parsed = new DOMParser().parseFromString(`<body title="${reference}">`, "text/html");
      known = parsed.body.title;
      references.set(reference, known);
    }
    return known;
  });
}

const references = new Map<string, string>();
