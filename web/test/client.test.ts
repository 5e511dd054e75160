/** Timing and races, on a fake clock. tests/browser runs the client against real servers. */

import assert from "node:assert/strict";
import { type TestContext, test } from "node:test";
import {
  Backstream,
  type Command,
  type OpenOptions,
  type ServerEvent,
  type Token,
} from "../src/client/index.js";

const USER = { type: "user", id: "m1", text: "Hi" } as const;
const WAITING = { type: "activity", id: "a", state: "waiting", label: "Refund 5?" } as const;
const settle = () => new Promise(setImmediate);

async function setUp(t: TestContext, { token, ...options }: OpenOptions & { token?: Token } = {}) {
  const sockets: FakeSocket[] = [];
  class FakeSocket extends EventTarget {
    sent: Command[] = [];
    constructor(
      readonly url: URL,
      readonly protocols: string[],
    ) {
      super();
      sockets.push(this);
    }
    send(frame: string) {
      this.sent.push(JSON.parse(frame));
    }
    close() {}
    say(...events: ServerEvent[]) {
      for (const event of events)
        this.dispatchEvent(new MessageEvent("message", { data: JSON.stringify(event) }));
    }
    replay(...events: ServerEvent[]) {
      const resumed = this.url.searchParams.has("after");
      this.say(
        { type: "hello", conversation: "c", resumed, heartbeat_s: 1, max_frame_bytes: 200 },
        ...events,
        { type: "synced" },
      );
    }
    drop(code = 1006) {
      this.dispatchEvent(Object.assign(new Event("close"), { code }));
    }
  }
  const page = new EventTarget();
  Object.assign(globalThis, {
    WebSocket: FakeSocket,
    addEventListener: page.addEventListener.bind(page),
  });
  t.mock.timers.enable({ apis: ["setTimeout", "Date"] });
  const chat = new Backstream({ url: "https://example.com/chat", token }).open("c", options);
  await settle();
  const socket = () => sockets.at(-1) as FakeSocket;
  const wait = async (ms: number) => {
    t.mock.timers.tick(ms);
    await settle();
  };
  const reconnect = async (code?: number) => {
    socket().drop(code);
    await wait(15_000);
  };
  return { chat, sockets, socket, wait, reconnect, page };
}

test("a message is resent until it is acknowledged, and no longer", async (t) => {
  const { chat, socket, reconnect } = await setUp(t);
  const sent = chat.send("Hi", { id: "m1" });
  assert.deepEqual(
    chat.state.sending.map(({ text }) => text),
    ["Hi"],
  );
  for (const _ of [1, 2]) {
    socket().replay();
    assert.deepEqual(socket().sent, [{ type: "send", id: "m1", text: "Hi" }]);
    await reconnect();
  }
  socket().replay(USER);
  await sent;
  assert.deepEqual([socket().sent, chat.state.sending, chat.state.turn], [[], [], "m1"]);
});

test("a refusal rejects its own command only", async (t) => {
  const { chat, socket } = await setUp(t);
  socket().replay();
  const refused = chat.send("One", { id: "m1" });
  chat.send("Two", { id: "m2" });
  socket().say({ type: "error", id: "m1", code: "busy", message: "Busy." });
  await assert.rejects(refused, { code: "busy", message: "Busy." });
  await assert.rejects(chat.send("é".repeat(100)), { code: "too_large" });
  assert.deepEqual(
    chat.state.sending.map(({ id }) => id),
    ["m2"],
  );
  assert.equal(socket().sent.length, 2);
});

test("it resumes from its cursor, and shows no half-finished replay", async (t) => {
  const { chat, socket, reconnect, wait } = await setUp(t);
  socket().replay(USER, { type: "checkpoint", cursor: "k 1" }, { type: "text", text: "Hel" });
  await reconnect();
  assert.equal(socket().url.href, "wss://example.com/chat/ws?conversation=c&after=k+1");
  socket().say({ type: "hello", conversation: "c", resumed: true });
  await wait(100);
  assert.deepEqual(chat.state.items, [USER, { type: "text", text: "Hel" }]);
  socket().say({ type: "text", text: "Hello" }, { type: "synced" });
  assert.deepEqual(chat.state.items, [USER, { type: "text", text: "Hello" }]);
});

test("heartbeats keep a connection, and silence ends it", async (t) => {
  const { chat, socket, wait } = await setUp(t);
  socket().replay();
  for (const _ of [1, 2, 3]) {
    await wait(3000);
    socket().say({ type: "ping" });
  }
  assert.equal(chat.state.status, "open");
  await wait(4000);
  assert.equal(chat.state.status, "reconnecting");
});

test("the wait doubles with each failure, with jitter, and a waking tab skips it", async (t) => {
  const { sockets, socket, wait, page } = await setUp(t);
  t.mock.method(Math, "random", () => 0.1);
  for (const [index, ms] of [150, 300, 600, 1200].entries()) {
    socket().drop();
    await wait(ms - 1);
    assert.equal(sockets.length, index + 1);
    await wait(2);
    assert.equal(sockets.length, index + 2);
  }
  socket().drop();
  page.dispatchEvent(new Event("online"));
  await settle();
  assert.equal(sockets.length, 6);
});

test("a tab that slept past the heartbeat reconnects on waking", async (t) => {
  const { sockets, socket, page } = await setUp(t);
  socket().replay();
  const wake = async () => {
    page.dispatchEvent(new Event("visibilitychange"));
    await settle();
    return sockets.length;
  };
  assert.equal(await wake(), 1);
  t.mock.method(Date, "now", () => 60_000);
  assert.equal(await wake(), 2);
});

test("a token is kept until it is refused", async (t) => {
  const asked: boolean[] = [];
  const { chat, socket, reconnect } = await setUp(t, {
    token: (refused) => `é?>${asked.push(refused)}`,
  });
  await reconnect();
  await reconnect(4401);
  assert.deepEqual(asked, [false, true]);
  assert.deepEqual(socket().protocols, [
    "backstream",
    `bearer.${Buffer.from("é?>2").toString("base64url")}`,
  ]);
  socket().drop(4401);
  assert.equal(chat.state.status, "unauthorized");
});

test("a malformed id ends it, and rejects what was waiting", async (t) => {
  const { chat, sockets, reconnect } = await setUp(t);
  const rejected = assert.rejects(chat.send("Hi"), { code: "closed" });
  await reconnect(4400);
  await rejected;
  assert.deepEqual([chat.state.status, sockets.length], ["closed", 1]);
});

test("a lost Stop is resent for its own turn only", async (t) => {
  const { chat, socket, reconnect } = await setUp(t);
  socket().replay(USER);
  const stopped = chat.stop();
  await reconnect();
  socket().replay(USER);
  assert.deepEqual(socket().sent, [{ type: "stop", turn: "m1" }]);
  await reconnect();
  socket().replay(USER, { type: "done", reason: "stopped" }, { ...USER, id: "m2" });
  await stopped;
  assert.deepEqual(socket().sent, []);
});

test("a lost yes is resent, but never for a later question", async (t) => {
  const { chat, socket, reconnect } = await setUp(t);
  socket().replay(USER, WAITING);
  chat.decide("a", true);
  await reconnect();
  socket().replay(USER, WAITING);
  assert.deepEqual(socket().sent, [{ type: "decide", id: "a", approved: true }]);
  await reconnect();
  socket().replay(USER, { ...WAITING, label: "Refund 500?" });
  assert.deepEqual(socket().sent, []);
});

test("a browser tool is claimed, runs once, and its result outlives a drop", async (t) => {
  const runs: unknown[] = [];
  const { socket, reconnect } = await setUp(t, { tools: { add: (input) => runs.push(input) } });
  const asking = (ask: object) => ({ ...WAITING, ask: { id: "q", tool: "add", ...ask } });
  socket().replay(USER, asking({ id: "old", input: {} }), asking({ tool: "toString" }));
  socket().say(asking({ id: "theirs", input: {}, runner: "another tab" }), asking({}));
  const [claim, ...others] = socket().sent;
  assert(claim?.type === "answer");
  assert.deepEqual([claim.id, others, runs], ["q", [], []]);
  const granted = asking({ id: "r", input: { n: 1 }, runner: claim.value });
  socket().say(granted);
  await reconnect();
  socket().replay(USER, granted);
  assert.deepEqual([runs, socket().sent], [[{ n: 1 }], [{ type: "answer", id: "r", value: 1 }]]);
});
