import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  type UIMessage,
} from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

const api = "/chat/ai-sdk";
const id = localStorage.getItem("conversation") ?? crypto.randomUUID();
localStorage.setItem("conversation", id);

async function stored(): Promise<UIMessage[]> {
  const response = await fetch(`${api}/${id}/messages`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function App({ messages }: { messages: UIMessage[] }) {
  const [text, setText] = useState("");
  const chat = useChat({
    id,
    messages,
    transport: new DefaultChatTransport({ api }),
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const busy = chat.status === "submitted" || chat.status === "streaming";
  // A resume replaces the stored answer, and with it any approval given meanwhile.
  const [resumed, setResumed] = useState(false);
  const { resumeStream } = chat;
  useEffect(() => void resumeStream().then(() => setResumed(true)), [resumeStream]);
  const decide = resumed
    ? (id: string, approved: boolean) => chat.addToolApprovalResponse({ id, approved })
    : undefined;
  // The answer then ends by itself, with just the text that the server kept.
  const stop = () => fetch(`${api}/${id}/stop`, { method: "POST" });
  const reconnect = async () => {
    chat.setMessages(await stored());
    await chat.resumeStream();
  };

  return (
    <main>
      <div role="log" aria-busy={busy}>
        {chat.messages.flatMap(({ id, role, parts }) =>
          parts.map((part, index) => (
            <Part key={`${id} ${index}`} author={role} part={part} decide={decide} />
          )),
        )}
      </div>
      {chat.error && (
        <p role="alert">
          {chat.error.message}
          <button type="button" onClick={reconnect}>
            Reconnect
          </button>
          <button type="button" onClick={() => chat.regenerate()}>
            Try again
          </button>
        </p>
      )}
      <form
        onSubmit={(event) => {
          event.preventDefault();
          if (busy || !text.trim()) return;
          chat.sendMessage({ text });
          setText("");
        }}
      >
        <input aria-label="Message" value={text} onChange={(it) => setText(it.target.value)} />
        <button type="submit" disabled={busy}>
          Send
        </button>
        <button type="button" disabled={!busy} onClick={stop}>
          Stop
        </button>
      </form>
    </main>
  );
}

interface PartProps {
  author: string;
  part: UIMessage["parts"][number];
  decide: ((id: string, approved: boolean) => void) | undefined;
}

function Part({ author, part, decide }: PartProps) {
  if (part.type === "text") return <p className={author}>{part.text}</p>;
  if (part.type !== "dynamic-tool") return null;
  return (
    <p className="activity">
      {part.title}
      {part.state === "output-error" && ` (${part.errorText})`}
      {part.state === "output-denied" && " (declined)"}
      {part.state === "approval-requested" &&
        decide &&
        [true, false].map((yes) => (
          <button key={String(yes)} type="button" onClick={() => decide(part.approval.id, yes)}>
            {yes ? "Approve" : "Deny"}
          </button>
        ))}
    </p>
  );
}

createRoot(document.getElementById("root") as HTMLElement).render(
  <App messages={await stored()} />,
);
