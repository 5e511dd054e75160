// Lets a test drive a client: actions come on stdin, and each new state goes to stdout.
import { createInterface } from "node:readline";

export const [kind = "", url = "", id = ""] = process.argv.slice(2);

let wire = "";
let cut = () => {};

/** The real fetch, with a record of what it read and a way to lose the network. */
export const tapped: typeof fetch = async (input, init) => {
  const response = await fetch(input, init);
  const decoder = new TextDecoder();
  const tap = new TransformStream<Uint8Array, Uint8Array>({
    start(controller) {
      cut = () => controller.error(new TypeError("network error"));
    },
    transform(bytes, controller) {
      wire += decoder.decode(bytes, { stream: true });
      controller.enqueue(bytes);
    },
  });
  return response.body ? new Response(response.body.pipeThrough(tap), response) : response;
};

export const stored = async () => (await tapped(`${url}/${id}/messages`)).json();
export const stop = () => fetch(`${url}/${id}/stop`, { method: "POST" });

type Actions = Record<string, (...input: never[]) => unknown>;

/** Returns the function to call when the state has changed. */
export function serve(state: () => object, actions: Actions): () => void {
  const all: Actions = { ...actions, cut: () => cut() };
  let finished = 0;
  const report = () => console.log(JSON.stringify({ ...state(), finished, wire }));
  createInterface(process.stdin).on("line", async (line) => {
    const [name, ...input]: [string, ...never[]] = JSON.parse(line);
    await (all[name] as Actions[string])(...input);
    finished++;
    report();
  });
  return report;
}
