// Everything from a log goes into the page as a text node, never as markup.
const $ = (id) => document.getElementById(id);
const visible = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);

function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.map((child) => (child instanceof Node ? child : visible(child ?? ""))));
  return node;
}

// Its name finds it again after it is drawn anew, so that it keeps the focus.
const button = (name, onclick, properties, ...children) => el("button", { name, onclick, ...properties }, ...children);

const drawn = {};
function draw(id, data, make) {
  const key = JSON.stringify(data);
  if (drawn[id] === key) return false;
  const focused = $(id).contains(document.activeElement) && document.activeElement.name;
  drawn[id] = key;
  $(id).replaceChildren(...make());
  [...$(id).querySelectorAll("button")].find((each) => each.name === focused)?.focus({ preventScroll: true });
  return true;
}

function facts(named) {
  const lines = Object.entries(named).filter(([, value]) => value);
  return el("dl", {}, ...lines.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

function bar(className, share) {
  const node = el("i", { className });
  node.style.height = share ? `max(2px, ${100 * share}%)` : 0;
  return node;
}

function size(bytes) {
  if (bytes == null) return "";
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power && 1)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const dollars = (amount) => `$${amount.toFixed(amount >= 1 || !amount ? 2 : 4)}`;
const moment = (time) => String(time ?? "").slice(0, 19).replace("T", " ");
const iso = (second) => new Date(second * 1000).toISOString().slice(0, 19);
const requestOf = (row) =>
  `${row.method || row.kind || "connection to"} ${row.host}${row.port && row.port !== 443 ? `:${row.port}` : ""}${row.path ?? ""}`;

function arrowKeys(container, back, forth) {
  container.onkeydown = (event) => {
    const buttons = [...container.querySelectorAll(":scope > button")];
    const step = { [back]: -1, [forth]: 1 }[event.key];
    if (step) event.preventDefault(), buttons[buttons.indexOf(event.target) + step]?.focus();
  };
}
