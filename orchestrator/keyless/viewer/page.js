// Everything from a log goes into the page as a text node, never as markup.
const token = new URLSearchParams(location.search).get("token");
const $ = (id) => document.getElementById(id);
const form = $("filters");
const state = { run: null, runs: [], narrowing: {}, opened: null, view: null, drawn: {} };
let wake = () => {};
let changes = 0;

const visible = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);

function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.map((child) => (child instanceof Node ? child : visible(child ?? ""))));
  return node;
}

function bar(className, side, share) {
  const node = el("i", { className });
  node.style[side] = share ? `max(2px, ${100 * share}%)` : 0;
  return node;
}

function size(bytes) {
  if (bytes == null) return "";
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power && 1)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const clock = (second) => new Date(second * 1000).toISOString().slice(11, 19);

// Drawing only what changed keeps the focus and any selection.
function draw(id, data, make) {
  const key = JSON.stringify(data);
  if (state.drawn[id] !== key) $(id).replaceChildren(...make(data));
  state.drawn[id] = key;
}

function change(narrowing = {}) {
  state.narrowing = narrowing;
  changes += 1;
  wake();
}

function filterBy(host) {
  form.elements.host.value = form.elements.host.value === host || /^[*(]/.test(host) ? "" : host;
  change();
}

function drawRuns() {
  draw("runs", [state.runs.map(({ size, ...rest }) => rest), state.run], ([runs]) =>
    runs.map((run) =>
      el(
        "button",
        { ariaCurrent: String(run.run === state.run), onclick: () => ((state.run = run.run), (state.opened = null), change()) },
        el("span", {}, run.name || run.command || run.run),
        el("small", {}, `${String(run.time ?? "").slice(0, 16).replace("T", " ")} · ${run.state}`),
      ),
    ),
  );
}

function drawCharts(view) {
  draw("totals", view.totals, ({ requests, refused, sent, received }) =>
    Object.entries({ requests: requests.toLocaleString(), refused: refused.toLocaleString(), sent: size(sent), received: size(received) })
      .map(([name, value]) => el("div", {}, el("b", {}, value), el("small", {}, name))),
  );
  $("findings-box").hidden = !view.findings.length;
  draw("findings", view.findings, (findings) =>
    findings.map((each) =>
      el(
        "button",
        { onclick: () => ((form.elements.dns.checked = each.kind.includes("DNS")), filterBy(each.host)) },
        el("b", {}, each.kind), el("span", {}, each.host), el("span", { className: "faint" }, each.detail),
        el("span", {}, size(each.sent) || `${each.count}×`),
      ),
    ),
  );
  draw("hosts", view.hosts, (hosts) => {
    const most = Math.max(1, ...hosts.map((each) => each.sent + each.received));
    return hosts.map((each) =>
      el(
        "button",
        { onclick: () => filterBy(each.host), title: `${each.requests} requests, ${size(each.sent)} sent` },
        el("span", {}, each.host),
        el("div", {}, bar("sent", "width", each.sent / most), bar("allow", "width", each.received / most)),
        el("span", {}, each.refused === each.requests ? "refused" : size(each.sent + each.received)),
      ),
    );
  });
  const { seconds, bars } = view.timeline;
  const first = bars[0]?.[0] ?? 0;
  const count = Math.max(30, ((bars.at(-1)?.[0] ?? 0) - first) / seconds + 1);
  draw("timeline", [view.timeline, state.narrowing.from], () => {
    const counts = new Map(bars);
    const most = Math.max(1, ...bars.map(([, [allowed, refused]]) => allowed + refused));
    return Array.from({ length: count }, (_, at) => {
      const from = first + at * seconds;
      const [allowed, refused] = counts.get(from) ?? [0, 0];
      const chosen = state.narrowing.from === from;
      return el(
        "div",
        {
          className: chosen ? "chosen" : "",
          title: `${clock(from)}: ${allowed} allowed, ${refused} refused`,
          onclick: () => change(chosen ? {} : { from, to: from + seconds }),
        },
        bar("allow", "height", allowed / most), bar("deny", "height", refused / most),
      );
    });
  });
  draw("axis", bars.length ? [first, first + count * seconds] : [], (ends) => ends.map((end) => el("span", {}, clock(end))));
}

function details(row) {
  const advice = {};
  for (const { under, rule } of row.advice ?? []) {
    (advice[`Add under ${under}`] ??= el("div", {})).append(el("div", {}, el("code", {}, rule)));
  }
  const facts = {
    Request: `${row.method ?? row.kind} ${row.host}${row.port ? `:${row.port}` : ""}${row.path ?? ""}`,
    Reason: row.reason,
    Rule: row.rule ?? "none matched",
    Why: row.message,
    ...advice,
    Error: row.error,
    Scrubbed: row.scrubbed,
    Address: row.address,
    Phase: row.phase,
    Took: row.ms != null && `${row.ms} ms`,
  };
  const lines = Object.entries(facts).flatMap(([name, value]) => (value ? [el("dt", {}, name), el("dd", {}, value)] : []));
  return el("tr", { className: "chosen" }, el("td", { colSpan: 7 }, el("dl", {}, ...lines)));
}

function drawRows(view) {
  draw("rows", [view.rows, state.opened, view.live], ([rows]) =>
    rows.flatMap((row) => {
      const toggle = () => ((state.opened = state.opened === row.id ? null : row.id), drawRows(state.view));
      const denied = row.verdict === "deny";
      const line = el(
        "tr",
        { tabIndex: 0, onclick: toggle, onkeydown: (event) => event.key === "Enter" && toggle() },
        el("td", { className: "faint" }, row.time.slice(11, 19)),
        el("td", { className: denied ? "deny" : "" }, denied ? "refused" : "allowed"),
        el("td", {}, row.ms == null ? (view.live ? "open" : "cut") : row.status),
        el("td", { className: "request" }, `${row.method ?? row.kind} ${row.host}${row.path ?? ""}`.slice(0, 300)),
        el("td", {}, [...(row.secrets ?? []), ...(row.carried ?? [])].join(" ")),
        el("td", {}, denied ? "" : size(row.sent)),
        el("td", {}, denied ? "" : size(row.received)),
      );
      return state.opened === row.id ? [line, details(row)] : [line];
    }),
  );
  $("shown").textContent = view.rows.length ? `${view.rows.length} shown, newest first` : "Nothing matches";
  $("older").disabled = !view.more;
  $("newest").disabled = !state.narrowing.before;
}

async function ask(path, query = {}) {
  const response = await fetch(`${path}?${new URLSearchParams({ ...query, token })}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function refresh() {
  const asked = changes;
  state.runs = await ask("/runs");
  state.run ??= state.runs[0]?.run;
  drawRuns();
  const run = state.runs.find((each) => each.run === state.run);
  if (!run) return;
  const key = JSON.stringify([asked, run]);
  if (state.key === key && state.view.loading == null) return;
  const view = await ask("/view", { ...Object.fromEntries(new FormData(form)), ...state.narrowing, run: state.run });
  if (asked !== changes) return;
  Object.assign(state, { view, key });
  $("run").hidden = false;
  $("title").textContent = visible(run.name || run.command || run.run);
  const progress = view.loading == null ? run.state : `reading, ${Math.floor(100 * view.loading)}%`;
  $("status").textContent = visible([run.run, progress, run.policy, run.partial && "partial: nothing confined this run"].filter(Boolean).join(" · "));
  drawCharts(view);
  drawRows(view);
}

form.oninput = () => change();
form.onreset = () => setTimeout(change);
form.onsubmit = (event) => event.preventDefault();
$("older").onclick = () => change({ ...state.narrowing, before: state.view.rows.at(-1).id });
$("newest").onclick = () => change({ ...state.narrowing, before: "" });
$("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};

for (;;) {
  const before = changes;
  let pause = 1000;
  try {
    await refresh();
    $("problem").hidden = true;
    if (state.view?.loading != null) pause = 0;
  } catch (error) {
    $("problem").hidden = false;
    $("problem").textContent = error instanceof TypeError ? "keyless ui is no longer running." : visible(error.message);
  }
  if (before === changes) await new Promise((resolve) => setTimeout((wake = resolve), pause));
}
