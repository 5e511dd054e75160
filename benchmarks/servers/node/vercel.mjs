// The Vercel AI SDK's streamText.
import { createAnthropic } from "@ai-sdk/anthropic";
import { isStepCount, streamText, tool } from "ai";
import { z } from "zod";
import { MAX_TOKENS, MODEL, SYSTEM, saveNote, serve } from "./job.mjs";

const model = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` })(MODEL);
const inputSchema = z.object({ text: z.string() });
const tools = { save_note: tool({ description: "Save a note.", inputSchema, execute: saveNote }) };

serve(async (history, show) => {
  const result = streamText({
    model,
    tools,
    instructions: SYSTEM,
    maxOutputTokens: MAX_TOKENS,
    messages: history,
    stopWhen: isStepCount(5),
    telemetry: { isEnabled: false },
  });
  for await (const text of result.textStream) show(text);
  history.push(...(await result.responseMessages));
});
