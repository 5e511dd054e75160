import { useEffect, useMemo, useRef, useState, useSyncExternalStore } from "react";
import {
  Backstream,
  type Conversation,
  INITIAL,
  newId,
  type OpenOptions,
  type Options,
  type State,
} from "./client/index.js";

export interface HookOptions extends Options, OpenOptions {
  /** The conversation's id. Without one, a new conversation lasts as long as the component. */
  conversation?: string;
}

const COMMANDS = [
  "send",
  "edit",
  "regenerate",
  "withdraw",
  "stop",
  "retry",
  "decide",
  "answer",
  "decline",
] as const;

type Commands = Pick<Conversation, (typeof COMMANDS)[number]>;

export interface Chat extends State, Commands {
  conversation: string;
  /** For the conversation list and files. */
  client: Backstream;
}

/** A live conversation. Only a new `url`, `conversation` or string `token` reconnects. */
export function useBackstream(options: HookOptions): Chat {
  const latest = useRef(options);
  useEffect(() => {
    latest.current = options;
  });
  const [fresh] = useState(newId);
  const id = options.conversation ?? fresh;
  const url = String(options.url);
  const token = typeof options.token === "function" ? true : options.token;

  const client = useMemo(() => {
    const ask = (refused: boolean) => {
      const current = latest.current.token;
      return typeof current === "function" ? current(refused) : (current ?? "");
    };
    return new Backstream({ url, token: token === true ? ask : token });
  }, [url, token]);

  const store = useMemo(() => {
    // Opened on first use, so that rendering, on a server too, has no effects.
    let open: Conversation | undefined;
    let subscribed = false;
    const connect = () => {
      open ??= client.open(id, {
        get tools() {
          return latest.current.tools;
        },
        onEvent: (event) => latest.current.onEvent?.(event),
      });
      return open;
    };
    const subscribe = (listener: () => void) => {
      if (open?.state.status === "closed") open = undefined;
      const unsubscribe = connect().subscribe(listener);
      subscribed = true;
      return () => {
        unsubscribe();
        subscribed = false;
        // Strict mode subscribes again at once, and must not lose a message that was just sent.
        queueMicrotask(() => subscribed || open?.close());
      };
    };
    const commands = Object.fromEntries(
      COMMANDS.map((name) => [
        name,
        (...args: unknown[]) => Reflect.apply(connect()[name], open, args),
      ]),
    ) as Commands;
    return { subscribe, commands, read: () => open?.state ?? INITIAL };
  }, [client, id]);

  const state = useSyncExternalStore(store.subscribe, store.read, () => INITIAL);
  return { ...state, ...store.commands, conversation: id, client };
}
