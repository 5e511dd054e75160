import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { Transcript } from "../src/client/index.js";

// The same cases hold the Python transcript, in tests/test_transcript.py.
for (const { name, events, ...expected } of JSON.parse(
  readFileSync("../tests/transcripts.json", "utf8"),
)) {
  test(name, () => {
    const transcript = new Transcript();
    for (const event of events) transcript.apply(event);
    const { items, queue, cursor = null } = transcript;
    assert.deepEqual(
      JSON.parse(JSON.stringify({ items, queue: [...queue.keys()], cursor })),
      expected,
    );
  });
}
