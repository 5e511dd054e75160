// The demo's additions to the page: a card for orders, and a panel with Claude's raw stream.

const MAX_LINES = 1000;
const STAGES = ["Packed", "Shipped", "Delivered"];

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function orderCard(order) {
  const stages = STAGES.map((stage, index) => {
    const node = element("li", index <= STAGES.indexOf(order.status) ? "reached" : "", stage);
    if (stage === order.status) node.ariaCurrent = "step";
    return node;
  });
  const refunded = Number(order.refunded_usd) ? ` · $${order.refunded_usd} refunded` : "";
  return element(
    "div",
    "demo-order",
    element("strong", "", order.item),
    element("span", "", `Order ${order.id} · $${order.total_usd}${refunded}`),
    element("ol", "", ...stages),
  );
}

/** An event as [style, name, detail]. */
function describe({ type, delta, content_block: block, ...event }) {
  if (delta?.type === "text_delta") return ["shown", delta.type, JSON.stringify(delta.text)];
  if (delta?.type) return ["private", delta.type, delta.partial_json ?? delta.thinking ?? ""];
  if (type === "message_delta") return ["", type, `stop_reason: ${delta.stop_reason}`];
  if (block?.name) return ["private", block.type, block.name];
  if (type === "http_error") return ["failed", `HTTP ${event.status}`, ""];
  if (type === "error") return ["failed", type, event.error.message];
  return ["", type, block?.type ?? ""];
}

const lines = element("div", "demo-lines");
lines.tabIndex = 0;
const panel = element(
  "aside",
  "demo-panel",
  element(
    "header",
    "",
    element("h2", "", "The raw stream"),
    element("p", "", "From the API to the server. In the demo only."),
    element("span", "shown", "Reaches the person"),
    element("span", "private", "Stays on the server"),
  ),
  lines,
);
panel.ariaLabel = "The raw stream";
document.body.append(panel);

function show(event) {
  const rows = [];
  if (event.type === "request") {
    rows.push(["request", "POST /v1/messages", ""]);
    for (const { content } of event.results) {
      const text = typeof content === "string" ? content : JSON.stringify(content);
      rows.push(["private", "tool_result", text]);
    }
  } else {
    rows.push(describe(event));
  }
  const following = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 40;
  for (const [style, name, detail] of rows) {
    lines.append(element("div", style, element("b", "", name), element("span", "", detail)));
  }
  while (lines.childElementCount > MAX_LINES) lines.firstChild.remove();
  if (following) lines.scrollTop = lines.scrollHeight;
}

function connect() {
  const socket = new WebSocket(new URL("raw", import.meta.url).href.replace("http", "ws"));
  socket.onmessage = ({ data }) => show(JSON.parse(data));
  socket.onclose = () => setTimeout(connect, 2000);
}

const chat = document.querySelector("backstream-chat");
chat.cards = { order: orderCard };
chat.addEventListener("backstream-conversation", () => lines.replaceChildren());
connect();
