// The baseline, on the TypeScript SDK's raw events.
import Anthropic from "@anthropic-ai/sdk";
import { MAX_TOKENS, MODEL, SYSTEM, saveNote, serve } from "./job.mjs";

const client = new Anthropic();
const schema = { type: "object", properties: { text: { type: "string" } }, required: ["text"] };
const tools = [{ name: "save_note", description: "Save a note.", input_schema: schema }];
const request = { model: MODEL, system: SYSTEM, max_tokens: MAX_TOKENS, tools, stream: true };

async function respond(messages, show) {
  const blocks = [];
  let joined = "";
  for await (const event of await client.messages.create({ ...request, messages })) {
    if (event.type === "content_block_delta") {
      joined += event.delta.text ?? event.delta.partial_json;
      if (event.delta.type === "text_delta") show(event.delta.text);
    } else if (event.type === "content_block_start") {
      blocks.push(event.content_block);
      joined = "";
    } else if (event.type === "content_block_stop") {
      const block = blocks.at(-1);
      if (block.type === "text") block.text = joined;
      else block.input = JSON.parse(joined);
    }
  }
  return blocks;
}

serve(async (history, show) => {
  for (;;) {
    const blocks = await respond(history, show);
    history.push({ role: "assistant", content: blocks });
    const results = [];
    for (const { type, id, input } of blocks) {
      if (type !== "tool_use") continue;
      results.push({ type: "tool_result", tool_use_id: id, content: await saveNote(input) });
    }
    if (results.length === 0) return;
    history.push({ role: "user", content: results });
  }
});
