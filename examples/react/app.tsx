import type { Item } from "backstream";
import { useBackstream } from "backstream/react";
import { type FormEvent, StrictMode, useState } from "react";
import { createRoot } from "react-dom/client";

function App() {
  // A fixed id, so that a refresh carries on. Ids are scoped to the user.
  const chat = useBackstream({ url: "/chat", conversation: "react-example" });
  const [draft, setDraft] = useState("");
  const [problem, setProblem] = useState("");
  const report = (error: Error) => setProblem(error.message);

  function submit(event: FormEvent) {
    event.preventDefault();
    setDraft("");
    setProblem("");
    chat.send(draft).catch((error) => {
      setDraft((typed) => draft + typed);
      report(error);
    });
  }

  return (
    <main>
      <h1>Orders</h1>
      <div role="log" aria-busy={!!chat.turn}>
        {chat.items.map((item, index) => (
          <Row key={index} item={item} decide={(id, yes) => chat.decide(id, yes).catch(report)} />
        ))}
        {[...chat.queue, ...chat.sending].map(({ id, text }) => (
          <p key={id} className="user waiting">
            {text}
          </p>
        ))}
      </div>
      <p role="status">{chat.status === "reconnecting" ? "Reconnecting…" : problem}</p>
      <form onSubmit={submit}>
        <input
          aria-label="Message"
          required
          value={draft}
          onChange={(event) => setDraft(event.target.value)}
        />
        <button type="submit">Send</button>
        {chat.turn && (
          <button type="button" onClick={() => chat.stop().catch(report)}>
            Stop
          </button>
        )}
      </form>
    </main>
  );
}

function Row({ item, decide }: { item: Item; decide(id: string, approved: boolean): void }) {
  switch (item.type) {
    case "user":
    case "text":
      return <p className={item.type}>{item.text}</p>;
    case "activity":
      return (
        <p className="activity">
          {item.label} ({item.progress ?? item.state})
          {item.state === "waiting" && !item.ask && (
            <>
              <button type="button" onClick={() => decide(item.id, true)}>
                Approve
              </button>
              <button type="button" onClick={() => decide(item.id, false)}>
                Deny
              </button>
            </>
          )}
        </p>
      );
    case "done":
      return item.message ? <p role="alert">{item.message}</p> : null;
    default:
      return null;
  }
}

createRoot(document.getElementById("root") as HTMLElement).render(
  <StrictMode>
    <App />
  </StrictMode>,
);
