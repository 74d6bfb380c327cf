const token = new URLSearchParams(location.search).get("token");
const form = $("filters");
const FILTERS = ["search", "host", "secret", "program", "verdict", "dns", "since", "until"];
const STATES = { ended: "sealed", running: "open", crashed: "cut or crashed" };
const VERDICTS = { sealed: "Sealed", open: "Open", unsealed: "Cut or crashed", tampered: "TAMPERED", unverified: "Not verified" };
const TABLES = {
  hosts: "Hosts", secrets: "Secrets", programs: "Programs, as the sandbox claims", models: "Models", pushes: "Pushes",
  tools: "Tool calls", answers: "Answers", rules: "Rules added while it ran", commands: "Commands", files: "Changed files (not signed)", commits: "Commits",
};
const HEADS = { input_tokens: "in", output_tokens: "out", cost_usd: "cost", time: "UTC" };
const CELLS = { sent: size, received: size, cost_usd: dollars, time: moment, review: (is) => (is ? "tools run it unasked" : "") };
const NARROWS = { host: "host", secret: "secret", program: "program", model: "search", tool: "search", ref: "search" };

let place = {}; // the view, as the address has it
let view = null;
let changes = 0;
let loaded = {};
let wake = () => {};
let runCount = 50;
const allowed = new Set();

function go(change, how = "pushState") {
  const next = Object.entries({ ...place, ...change }).filter(([, value]) => value);
  history[how](null, "", `#${new URLSearchParams(next)}`);
  readAddress();
}

const narrow = (change, how) => go({ before: "", row: "", ...change }, how);
const toggle = (name, value) => narrow({ [name]: place[name] === value || value.startsWith("(") ? "" : value });

function readAddress() {
  place = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  for (const field of [...form.elements].filter((each) => each.name)) {
    if (field.type === "checkbox") field.checked = !!place[field.name];
    else if (field.value !== (place[field.name] ?? "")) field.value = place[field.name] ?? "";
  }
  document.documentElement.style.colorScheme = ["light", "dark"].includes(place.theme) ? place.theme : "";
  $("pause").textContent = place.paused ? "Resume" : "Pause";
  $("pause").ariaPressed = String(!!place.paused);
  $("run").hidden ||= loaded.run !== place.run;
  if (view) drawRows();
  changes += 1;
  wake();
}

async function call(path, body) {
  const response = await fetch(path, { method: "POST", headers: { Authorization: `Bearer ${token}` }, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function complain(error, seconds = 0) {
  if (!error && Date.now() < $("problem").staysUntil) return;
  const text = error instanceof TypeError ? "keyless ui is no longer running." : visible(error?.message.trim());
  Object.assign($("problem"), { hidden: !error, textContent: text, staysUntil: Date.now() + seconds * 1000 });
  if (seconds) $("problem").scrollIntoView({ block: "nearest" });
}

const act = (path, body, then = () => {}) => call(path, body).then(then, (error) => complain(error, 8)).then(readAddress);

function drawRuns(runs, more) {
  const stateOf = (run) => (run.state === "unchecked" && run.run === loaded.run && view?.verdict?.state) || STATES[run.state] || run.state;
  const lines = runs.map((run) => [run.run, run.name || run.command || run.run, moment(run.time).slice(0, 16), stateOf(run)]);
  draw("runs", [lines, more, place.run], () => [
    ...lines.map(([run, name, time, state]) =>
      button(
        run, () => narrow({ run, since: "", until: "" }), { ariaCurrent: String(run === place.run) },
        el("span", {}, name),
        el("small", { className: ["sealed", "open", "unchecked"].includes(state) ? "" : "deny" }, `${state} · ${time}`),
      ),
    ),
    ...(more ? [button("more", () => ((runCount *= 4), readAddress()), {}, `Show older runs (${more})`)] : []),
  ]);
}

function drawAsks(asks) {
  $("asks-box").hidden = !asks.length;
  document.title = `${asks.length ? `(${asks.length}) ` : ""}keyless audit log`;
  const hasMoved = draw("asks", asks.map((ask) => ask.id), () =>
    asks.map((ask) => {
      const reply = (name, allows, always, label) =>
        button(`${ask.id} ${name}`, () => Date.now() > $("asks").settles && act("/answer", { ask: ask.id, allows, always }), { className: name }, label);
      return el(
        "div", {},
        facts({
          Host: `${ask.host}:${ask.port}`, Secrets: ask.secrets.join(", "), Refs: ask.refs.join(" "), Tool: ask.tool,
          Request: el("code", {}, ask.method ? `${ask.method} ${ask.path}` : "a connection that is not HTTP"),
          From: `${ask.sandbox ?? ask.run}, at ${moment(ask.time)} UTC`,
        }),
        el("div", { className: "actions" }, reply("main", true, false, "Allow"), reply("no", false, false, "Deny"), reply("always", true, true, `Always allow ${ask.always}`)),
      );
    }),
  );
  // A click that was meant for one question must not answer the one that took its place.
  if (hasMoved) $("asks").settles = Date.now() + 500;
}

function drawOverview() {
  const { verdict, loading, totals, findings } = view;
  $("verdict").className = verdict?.state ?? "reading";
  draw("verdict", [verdict, loading], () =>
    verdict
      ? [el("b", {}, `${VERDICTS[verdict.state]}: `), el("span", {}, `${verdict.message}.`)]
      : [el("b", {}, "Not yet verified: "), el("span", {}, `reading, ${Math.floor(100 * loading)}%`)],
  );
  const shown = { requests: totals.requests.toLocaleString(), refused: totals.refused.toLocaleString(), sent: size(totals.sent), received: size(totals.received) };
  if (totals.input_tokens) shown.tokens = (totals.input_tokens + totals.output_tokens).toLocaleString();
  if (totals.input_tokens) shown[totals.unpriced ? "cost, in part" : "cost"] = dollars(totals.cost_usd);
  draw("totals", shown, () => Object.entries(shown).map(([name, value]) => el("div", {}, el("b", {}, value), el("small", {}, name))));
  $("findings-box").hidden = !findings.length;
  draw("findings", findings, () =>
    findings.map((each, at) =>
      button(
        `${at}`, () => narrow({ dns: each.kind.includes("DNS") && "on", search: each.host.replace(/^\*|^\(.*/, "") }), {},
        el("b", {}, each.kind), el("span", {}, each.host), el("span", { className: "faint" }, each.detail),
        el("span", {}, size(each.sent) || `${each.count}×`),
      ),
    ),
  );
}

function drawTables() {
  const names = Object.keys(TABLES).filter((name) => view[name].length);
  draw("tables", [names.map((name) => view[name]), view.more, place.whole], () =>
    names.map((name) => {
      const rows = view[name];
      const keys = Object.keys(rows[0]).filter((key) => key === "requests" || rows.some((row) => row[key]));
      const kind = (key) => ({ className: typeof rows[0][key] === "number" ? "number" : "" });
      const cell = (row, key) =>
        NARROWS[key] ? button(`${name} ${row[key]}`, () => toggle(NARROWS[key], row[key]), {}, row[key]) : (CELLS[key] ?? ((value) => value.toLocaleString()))(row[key]);
      const more = place.whole ? el("small", {}, `and ${view.more[name]} more, which keyless log summary --json lists`) : button(name, () => go({ whole: "on" }), {}, `Show ${view.more[name]} more`);
      return el(
        "section", { id: name }, el("h2", {}, TABLES[name]),
        el("table", {}, el("tr", {}, ...keys.map((key) => el("th", kind(key), HEADS[key] ?? key))),
          ...rows.map((row) => el("tr", {}, ...keys.map((key) => el("td", kind(key), cell(row, key)))))),
        view.more[name] ? more : "",
      );
    }),
  );
}

function drawTimeline() {
  const { seconds, bars } = view.timeline;
  const first = bars[0]?.[0] ?? 0;
  const length = bars.length && Math.max(30, (bars.at(-1)[0] - first) / seconds + 1);
  draw("timeline", [view.timeline, place.since], () => {
    const counts = new Map(bars.map(([start, ...both]) => [start, both]));
    const most = Math.max(1, ...bars.map(([, passed, refused]) => passed + refused));
    return Array.from({ length }, (_, at) => {
      const [since, until] = [at, at + 1].map((each) => iso(first + each * seconds));
      const [passed, refused] = counts.get(first + at * seconds) ?? [0, 0];
      const isChosen = place.since === since;
      const title = `${moment(since)}: ${passed} allowed, ${refused} refused`;
      return button(
        since, () => narrow(isChosen ? { since: "", until: "" } : { since, until }),
        { title, ariaLabel: title, ariaPressed: String(isChosen), tabIndex: at ? -1 : 0 },
        bar("allow", passed / most), bar("deny", refused / most),
      );
    });
  });
  draw("axis", [first, length, seconds], () => (length ? [0, length] : []).map((at) => el("span", {}, moment(iso(first + at * seconds)))));
}

function details(row) {
  const advice = {};
  for (const { under, rule } of row.advice ?? []) (advice[`Add under ${under}`] ??= el("div", {})).append(el("code", {}, rule));
  const key = `${loaded.run} ${row.id}`;
  const allow = () => act("/allow", { run: loaded.run, advice: row.advice }, () => allowed.add(key));
  const offer = allowed.has(key)
    ? el("span", { id: "allowed", role: "status" }, "Allowed until the sandbox stops. To keep it, add it to the policy.")
    : button("allow", allow, { id: "allow", className: "main" }, "Allow this");
  return el(
    "div", { className: "details" },
    facts({
      Warning: row.unverified && "This record does not follow from the one before it.",
      Request: requestOf(row), Reason: row.reason, Rule: row.rule ?? "none matched", Why: row.message, ...advice, Error: row.error,
      "Answered by": row.answered_by, "Claims to be": row.program, Refs: row.refs?.join(" "), Tool: row.tool, Model: row.model,
      Tokens: row.tokens && `${row.tokens.input} in, ${row.tokens.output} out${row.estimated ? ", estimated" : ""}`,
      Cost: row.cost_usd && dollars(row.cost_usd), Scrubbed: row.scrubbed, Address: row.address, Phase: row.phase,
      Took: row.ms != null && `${row.ms} ms, with ${size(row.sent ?? 0)} sent and ${size(row.received ?? 0)} received`,
    }),
    row.advice?.length && view.verdict?.state === "open" ? offer : "",
  );
}

function drawRows() {
  draw("rows", [view.rows, loaded.run, place.row, view.live, view.verdict?.state, allowed.size], () =>
    view.rows.flatMap((row, at) => {
      const [isOpen, isRefused] = [place.row === String(row.id), row.verdict === "deny"];
      const span = (className, text) => el("span", { className }, text);
      // An open row holds the list still, and the address finds it again.
      const open = () => go(isOpen ? { row: "", before: place.held ? "" : place.before, held: "" } : { row: row.id, held: place.held || (!place.before && "on"), before: place.before || view.rows[0].id + 1 }, "replaceState");
      const line = button(
        `${row.id}`, open, { className: "line", ariaExpanded: String(isOpen), tabIndex: at && !isOpen ? -1 : 0 },
        span("faint", moment(row.time)),
        span(isRefused || row.unverified ? "deny" : "", row.unverified ? "suspect" : isRefused ? "refused" : "allowed"),
        span("status", row.ms == null ? (view.live ? "open" : "cut") : row.status),
        span("request", requestOf(row).slice(0, 300)),
        span("names secrets", [...(row.secrets ?? []), ...(row.carried ?? [])].join(" ")), span("names faint", row.program),
        span("size", isRefused ? "" : size(row.sent)), span("size", isRefused ? "" : size(row.received)),
      );
      return isOpen ? [line, details(row)] : [line];
    }),
  );
  const order = place.before ? "and held still" : "newest first";
  $("shown").textContent = view.rows.length ? `${view.rows.length} shown, ${order}` : view.loading == null ? "Nothing matches" : "";
  $("older").disabled = !view.has_older;
  $("newest").disabled = !place.before;
}

async function refresh() {
  const asked = changes;
  const { runs, more, asks } = await call("/overview", { run: place.run, count: runCount });
  drawAsks(asks);
  if (!place.run && runs.length) return go({ run: runs[0].run }, "replaceState");
  const run = runs.find((each) => each.run === place.run);
  const query = Object.fromEntries(["run", "before", "whole", ...FILTERS].filter((name) => place[name]).map((name) => [name, place[name]]));
  const [key, stamp] = [query, run].map((each) => JSON.stringify(each));
  const isCurrent = key === loaded.key && view?.loading == null && (place.paused || (stamp === loaded.stamp && !view.live));
  if (!(isCurrent && place.paused)) drawRuns(runs, more);
  if (!place.run || isCurrent) return;
  $("title").textContent = visible(run?.name || run?.command || place.run);
  $("status").textContent = visible([place.run, run?.time && `${moment(run.time)} UTC`, run?.policy, run?.partial && "partial: nothing confined this run"].filter(Boolean).join(" · "));
  try {
    const next = await call("/view", query);
    if (asked !== changes) return;
    [view, loaded] = [next, { key, stamp, run: place.run }];
  } catch (error) {
    // Only a mistyped filter leaves anything of the last view standing.
    const isFilters = error.message.startsWith("--");
    if (isFilters && view) (view.rows = []), drawRows();
    $("run").hidden = !isFilters;
    loaded = { run: isFilters && place.run };
    throw error;
  }
  $("run").hidden = false;
  for (const part of [drawOverview, drawTimeline, drawRows, drawTables]) part();
}

form.oninput = ({ target }) => narrow({ held: "", [target.name]: target.type === "checkbox" ? target.checked && "on" : target.value }, place[target.name] ? "replaceState" : "pushState");
form.onreset = (event) => (event.preventDefault(), narrow(Object.fromEntries(FILTERS.map((name) => [name, ""]))));
form.onsubmit = (event) => event.preventDefault();
$("older").onclick = () => narrow({ held: "", before: view.rows.at(-1).id });
$("newest").onclick = () => narrow({ held: "" });
$("pause").onclick = () => go({ paused: !place.paused && "on" }, "replaceState");
$("skip").onclick = () => document.querySelector("main").focus();
$("theme").onclick = () => {
  const isDark = place.theme ? place.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  go({ theme: isDark ? "light" : "dark" }, "replaceState");
};
arrowKeys($("runs"), "ArrowUp", "ArrowDown");
arrowKeys($("rows"), "ArrowUp", "ArrowDown");
arrowKeys($("timeline"), "ArrowLeft", "ArrowRight");
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input")) event.preventDefault(), form.elements.search.focus();
});
addEventListener("popstate", readAddress);

readAddress();
for (;;) {
  const before = changes;
  let pause = 1000;
  try {
    await refresh();
    complain(null);
    if (view?.loading != null) pause = 0;
  } catch (error) {
    complain(error);
  }
  if (before === changes) await new Promise((resolve) => setTimeout((wake = resolve), pause));
}
