/*! Backstream, MIT. Notices for bundled code: licenses.txt */
import"./backstream.js";var t=document.createElement("backstream-chat");t.setAttribute("launcher","");t.setAttribute("url",new URL("..",import.meta.url).href);var a=[...document.scripts].find(({src:e})=>e===import.meta.url);for(let[e,r=""]of Object.entries(a?.dataset??{}))t.setAttribute(e,r);document.body.append(t);
