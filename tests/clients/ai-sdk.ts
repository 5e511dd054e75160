// The chat that `useChat` wraps, set up as docs/frontends.md says.
import * as six from "ai6";
import * as seven from "ai7";
import { id, kind, serve, stop, stored, tapped, url } from "./remote";

const ai = kind === "ai6" ? (six as unknown as typeof seven) : seven;
const calls: unknown[] = [];

class State implements seven.ChatState<seven.UIMessage> {
  status: seven.ChatStatus = "ready";
  error: Error | undefined;
  messages: seven.UIMessage[] = [];
  snapshot = <T>(thing: T) => structuredClone(thing);
  pushMessage(message: seven.UIMessage) {
    this.messages = [...this.messages, structuredClone(message)];
  }
  popMessage() {
    this.messages = this.messages.slice(0, -1);
  }
  replaceMessage(index: number, message: seven.UIMessage) {
    this.messages = this.messages.with(index, structuredClone(message));
  }
}

class Chat extends ai.AbstractChat<seven.UIMessage> {}

const state = new State();
const chat: Chat = new Chat({
  id,
  state: new Proxy(state, {
    set(target, key, value) {
      setImmediate(report);
      return Reflect.set(target, key, value);
    },
  }),
  transport:
    kind === "socket"
      ? new ai.WebSocketChatTransport({ url })
      : new ai.DefaultChatTransport({ api: url, fetch: tapped }),
  sendAutomaticallyWhen: (options) =>
    ai.lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
    ai.lastAssistantMessageIsCompleteWithToolCalls(options),
  onToolCall({ toolCall }) {
    calls.push({ id: toolCall.toolCallId, name: toolCall.toolName, input: toolCall.input });
  },
});

const report = serve(
  () => ({
    messages: chat.messages,
    busy: chat.status === "submitted" || chat.status === "streaming",
    error: chat.error?.message ?? null,
    calls,
    approvals: (chat.lastMessage?.parts ?? []).flatMap((part) =>
      ai.isToolUIPart(part) && part.state === "approval-requested" ? [part.approval.id] : [],
    ),
  }),
  {
    send: (text: string, files: { name: string; data: string }[] = [], context?: object) => {
      const parts = files.map(({ name, data }) => ({
        type: "file" as const,
        filename: name,
        mediaType: "application/octet-stream",
        url: `data:application/octet-stream;base64,${data}`,
      }));
      return chat.sendMessage({ text, files: parts }, { body: { context } });
    },
    edit: (messageId: string, text: string) => chat.sendMessage({ text, messageId }),
    regenerate: () => chat.regenerate(),
    resume: () => chat.resumeStream(),
    load: async () => {
      const messages = await stored();
      if (messages.length) await ai.validateUIMessages({ messages });
      chat.messages = messages;
    },
    stop: () => (kind === "socket" ? chat.stop() : stop()),
    abort: () => chat.stop(),
    decide: async (decisions: Record<string, boolean>) => {
      for (const [id, approved] of Object.entries(decisions)) {
        await chat.addToolApprovalResponse({ id, approved });
      }
    },
    answer: (toolCallId: string, output: unknown) =>
      chat.addToolOutput({ tool: "any", toolCallId, output }),
  },
);
