import assert from "node:assert/strict";
import { test } from "node:test";
import { Marked, Parser, type Token } from "marked";
import { Blocks } from "../src/element/blocks.js";
import { partsOf, uncited } from "../src/element/turns.js";

const PIECES = [
  "# Title",
  "Title\n=====",
  "Plain **bold**, _italic_ and `code`.",
  "Two\nlines",
  "1. one\n2. two\n3. three",
  "7) seven\n\n8) eight\n\n   more\n9) nine",
  "- a\n  - nested\n  - list\n- b\n- [x] c",
  "* star\n*\tstar\n* star  ",
  "- item\n  ```js\n  let a;\n\n  let b;\n  ```\n- next",
  "| a | b |\n|:--|--:|\n| 1 | 2 |\n| 3 | 4 |\n| 5 | 6 |",
  "```python\ndef f():\n\n    return 1\n```",
  "> quote\n> more\nlazy",
  "---",
  "    indented\n\n    code",
  "[reference][r]",
  "[r]: https://example.com/",
];

// The element draws loose and tight lists alike.
const drawn = (tokens: Token[]) => Parser.parse(tokens).replace(/<\/?p>|\s/g, "");

function stream(text: string, step: () => number, each = (_: Token[]) => {}): Token[] {
  const blocks = new Blocks();
  for (let end = 0; end < text.length; end += step()) each(blocks.read(text.slice(0, end), true));
  return blocks.read(text, false);
}

test("however a text is cut up, it ends as if it had been read whole", () => {
  let seed = 1;
  const below = (limit: number) => {
    seed = (seed * 48271) % 2147483647;
    return seed % limit;
  };
  for (let round = 0; round < 400; round++) {
    const gaps = ["\n\n", "\n\n", "\n", "\n\n\n", "\r\n\r\n"];
    const text = Array.from(
      { length: 5 },
      () => `${PIECES[below(PIECES.length)]}${gaps[below(5)]}`,
    ).join("");
    const whole = new Marked({ breaks: true }).lexer(text);
    assert.equal(drawn(stream(text, () => 1 + below(14))), drawn(whole), JSON.stringify(text));
  }
});

test("half-written syntax never shows", () => {
  const text =
    "Some **bold** and `code` and [a link](https://example.com/).\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n```js\nlet a;\n```\n\n## End";
  stream(
    text,
    () => 1,
    (tokens) => {
      assert.doesNotMatch(Parser.parse(tokens).replace(/<[^>]*>/g, ""), /[*`|#[\]]|http/);
    },
  );
});

test("finished blocks, items and rows are not read again", () => {
  for (const text of ["A paragraph.\n\n", "- An item.\n", "| a | b |\n"]) {
    const start = text.startsWith("|") ? "| a | b |\n|---|---|\n" : "";
    const blocks = new Blocks();
    const first = (count: number) => {
      const [block] = blocks.read(start + text.repeat(count), true);
      return (
        block &&
        (("items" in block && block.items[0]) || ("rows" in block && block.rows[0]) || block)
      );
    };
    assert.equal(first(5), first(9));
  }
});

test("a huge paragraph is cut in the same places, however it arrives", () => {
  for (const piece of ["A **bold** word. ", "A line\n", "word ", "一句话。"]) {
    const text = piece.repeat(3000);
    const pieces = (step: number) => stream(text, () => step).map(({ raw }) => raw);
    assert(pieces(Infinity).length > 2);
    assert.deepEqual(pieces(701), pieces(Infinity));
    assert.equal(pieces(701).join(""), text);
  }
});

test("a rewound text is read afresh", () => {
  const blocks = new Blocks();
  blocks.read("One.\n\nTwo.\n\nThree.\n", true);
  assert.equal(drawn(blocks.read("Uno.\n\nDos.", false)), "Uno.Dos.");
});

test("a source leaves the Markdown around it whole", () => {
  for (const before of ["A **fact**", "A fact.\n\n", "```\ncode\n```\n", "| a |\n|---|\n| 1 |\n"]) {
    const text = (value: string) => ({ type: "text", text: value }) as const;
    const source = { type: "source", title: "Atlas" } as const;
    const [part] = partsOf([text(before), source, source, text("\n# Next")]);
    assert(part?.type === "prose");
    assert.equal(part.sources.length, 1);
    const read = (value: string) => drawn(new Blocks().read(value, false));
    assert.notEqual(uncited(read(part.text)), read(part.text));
    assert.equal(uncited(read(part.text)), read(`${before}\n# Next`));
  }
});
