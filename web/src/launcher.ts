/** Adds the floating chat to a page. The script tag's `data-*` become the element's attributes. */

import "./element/index.js";

const chat = document.createElement("backstream-chat");
chat.setAttribute("launcher", "");
chat.setAttribute("url", new URL("..", import.meta.url).href);
const tag = [...document.scripts].find(({ src }) => src === import.meta.url);
for (const [name, value = ""] of Object.entries(tag?.dataset ?? {})) chat.setAttribute(name, value);
document.body.append(chat);
