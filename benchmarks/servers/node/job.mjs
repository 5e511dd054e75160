// The agent of ../job.py, and the endpoint of ../hosting.py.
import { WebSocketServer } from "ws";

export const MODEL = "claude-sonnet-5-6";
export const SYSTEM = "You are a careful assistant. Save a note before you answer.";
export const MAX_TOKENS = 64_000;

export async function saveNote({ text }) {
  return `@@saved-${text.length}-${process.hrtime.bigint()}@`;
}

export function serve(answer) {
  const port = Number(process.argv[2]);
  const server = new WebSocketServer({ host: "127.0.0.1", port, perMessageDeflate: false });
  server.on("connection", (socket) => {
    const history = [];
    const show = (text) => socket.send(JSON.stringify({ type: "text", text }));
    socket.on("message", async (frame) => {
      history.push({ role: "user", content: JSON.parse(frame).text });
      await answer(history, show);
      socket.send(JSON.stringify({ type: "done", reason: "complete" }));
    });
  });
}
