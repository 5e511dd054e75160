// AG-UI's own client, set up as docs/frontends.md says.
import { randomUUID } from "node:crypto";
import { HttpAgent, type RunAgentParameters } from "@ag-ui/client";
import { id, serve, stop, stored, tapped, url } from "./remote";

const agent = new HttpAgent({ url, threadId: id, fetch: tapped });
const calls: unknown[] = [];
let error: string | null = null;

// It warns of any event that it had to repair.
console.warn = (warning) => {
  throw new Error(warning);
};

agent.subscribe({
  onMessagesChanged: () => report(),
  onRunErrorEvent({ event }) {
    error = event.message;
  },
  onToolCallEndEvent({ event, toolCallName, toolCallArgs }) {
    if (toolCallName !== "activity") {
      calls.push({ id: event.toolCallId, name: toolCallName, input: toolCallArgs });
    }
  },
  onRunFinishedEvent({ event }) {
    for (const it of event.outcome?.type === "interrupt" ? event.outcome.interrupts : []) {
      const input = { question: it.message, schema: it.responseSchema };
      if (it.reason === "input_required") calls.push({ id: it.id, name: "ask", input });
    }
  },
});

async function run(parameters: RunAgentParameters = {}) {
  error = null;
  const resume = agent.pendingInterrupts.map((it) => ({
    interruptId: it.id,
    status: "cancelled" as const,
  }));
  await agent.runAgent({ resume, ...parameters }).catch((reason) => {
    error = reason.message;
  });
}

function replace(index: number, text?: string) {
  const [message] = agent.messages.splice(index);
  if (message?.role === "user") agent.addMessage({ ...message, content: text ?? message.content });
  return run({ forwardedProps: { regenerate: true } });
}

const resolve = (payloads: [string, unknown][]) =>
  run({
    resume: payloads.map(([interruptId, payload]) => ({
      interruptId,
      status: "resolved",
      payload,
    })),
  });

const report = serve(
  () => ({
    messages: agent.messages,
    busy: agent.isRunning,
    error,
    calls,
    approvals: agent.pendingInterrupts.filter((it) => it.reason === "tool_call").map((it) => it.id),
  }),
  {
    send: (text: string, files: { name: string; data: string }[] = [], context?: object) => {
      const parts = files.map(({ name, data }) => ({
        type: "document" as const,
        source: { type: "data" as const, value: data, mimeType: "application/octet-stream" },
        metadata: { filename: name },
      }));
      const content = files.length ? [...parts, { type: "text" as const, text }] : text;
      agent.addMessage({ id: randomUUID(), role: "user", content });
      return run({ forwardedProps: { context } });
    },
    edit: (messageId: string, text: string) =>
      replace(
        agent.messages.findIndex((it) => it.id === messageId),
        text,
      ),
    regenerate: () => replace(agent.messages.findLastIndex((it) => it.role === "user")),
    resume: () => run(),
    load: async () => agent.setMessages(await stored()),
    stop,
    abort: () => agent.abortRun(),
    decide: (decisions: Record<string, boolean>) =>
      resolve(Object.entries(decisions).map(([id, approved]) => [id, { approved }])),
    answer: (toolCallId: string, output: unknown) => {
      if (agent.pendingInterrupts.length) return resolve([[toolCallId, output]]);
      const content = typeof output === "string" ? output : JSON.stringify(output);
      agent.addMessage({ id: randomUUID(), role: "tool", toolCallId, content });
      return run();
    },
  },
);
