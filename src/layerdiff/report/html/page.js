// Draws the plots and works the map. Text from a trace reaches the page only through textContent or `plain`.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads a subset of HTML in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const element = (tag, text = "") => Object.assign(document.createElement(tag), { textContent: text });

function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const [data, library] = await Promise.all([unpack("data").then(JSON.parse), unpack("library")]);
document.head.append(element("script", library));
const cells = [...document.querySelectorAll("#map button")];
let selected = null;

function table(rows, caption) {
  const result = element("table");
  result.className = "rows";
  if (caption) result.createCaption().textContent = caption;
  for (const [heading, ...rest] of rows) {
    result.insertRow().append(element("th", heading), ...rest.map((value) => element("td", value ?? "not finite")));
  }
  return result;
}

function draw(id, traces, { x = {}, y = {}, ...rest } = {}) {
  const axis = { gridcolor: colour("line"), zerolinecolor: colour("line"), automargin: true, exponentformat: "e" };
  const layout = {
    margin: { l: 44, r: 6, t: 6, b: 22 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif", size: 11, color: colour("quiet") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("quiet"), font: { color: colour("text") } },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    showlegend: false,
    hovermode: "x unified",
    xaxis: { ...axis, showgrid: false, zeroline: false, ...x },
    yaxis: { ...axis, ...y },
    ...rest,
  };
  return Plotly.react(id, traces, layout, { displayModeBar: false, responsive: true });
}

// A logarithmic axis over the whole decades that hold `values`.
function decades(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(powers.reduce((one, other) => Math.min(one, other), powers[0] ?? -1));
  const high = Math.ceil(powers.reduce((one, other) => Math.max(one, other), powers[0] ?? 0));
  return { type: "log", range: [low - 0.25, high + 0.25], dtick: Math.max(1, Math.ceil((high - low) / 5)) };
}

// An exact match has no logarithm, so it is drawn on the lowest line.
const floored = (values, floor) => values.map((value) => (value === null ? null : Math.max(value, floor)));

function style(name) {
  const dots = (color, symbol, size) => ({ mode: "markers", marker: { color: colour(color), symbol, size } });
  const line = (color, width, dash) => ({ mode: "lines", line: { color: colour(color), width, dash } });
  const small = data.nodes.length > 200 ? 3 : 5;
  return {
    engine: { ...line("engine", 1.5), mode: "lines+markers", marker: { size: 4 } },
    reference: { ...line("reference", 5), opacity: 0.4 }, // wide, so that it shows under an equal engine
    cause: dots("cause", "circle-open", 8),
    left: dots("cause", "circle-open", 5),
    noise: { ...line("quiet", 1), opacity: 0.45 },
    unpinned: line("text", 1),
    agrees: dots("reference", "circle", small),
    diverges: dots("engine", "diamond", small + 3),
    pair: { mode: "lines+markers", marker: { size: 4 } },
  }[name];
}

async function drawDepth() {
  const names = [...new Set([...data.nodes.map((node) => node.name), ...data.depth.flatMap((line) => line.tensors)])];
  const places = new Map(names.map((name, index) => [name, index]));
  const starts = new Map();
  names.forEach((name, index) => {
    const layer = /^layers\.(\d+)\./.exec(name)?.[1];
    if (layer && !starts.has(layer)) starts.set(layer, index);
  });
  const ticks = [...starts].filter((_, index) => index % Math.ceil(starts.size / 16) === 0);
  const y = { ...decades(data.depth.flatMap((line) => line.values)), title: { text: "relative error" } };
  const traces = data.depth.map((line) => ({
    ...style(line.style),
    name: plain(line.name),
    x: line.tensors.map((name) => places.get(name)),
    y: floored(line.values, 10 ** Math.ceil(y.range[0])),
    customdata: line.values,
    text: line.tensors.map(plain),
    hovertemplate: "%{text}<br>%{fullData.name}: %{customdata}<extra></extra>",
  }));
  const x = ticks.length
    ? { title: { text: "layer" }, tickvals: ticks.map((tick) => tick[1]), ticktext: ticks.map((tick) => tick[0]) }
    : { title: { text: "tensor" } };
  return draw("depth", traces, { x, y, showlegend: true, hovermode: "closest" });
}

const token = (position) => (position in data.tokens ? ` (${data.tokens[position]})` : "");

// What each plot of a node shows: its caption, its x axis, and its lines as [name, style, values].
function describePlots(detail) {
  const spaced = (count, first, step) => Array.from({ length: count }, (_, index) => first + index * step);
  const columns = { axis: "column", x: spaced(detail.engine.length, detail.first_column, 1) };
  const broken = detail.engine.filter((value) => value === null).length;
  const profile = (axis, each, x) =>
    each && {
      axis,
      caption: `Error ÷ noise by ${axis}${each.step > 1 ? `, worst of each ${each.step}` : ""}`,
      x: x ?? spaced(each.engine.length, 0, each.step),
      lines: [["engine", "engine", each.engine], ["left by the cause", "left", each.cause]],
      ratios: true,
    };
  const channel = detail.by_head && detail.channel_word === "channel" ? "channel of a head" : detail.channel_word;
  return {
    values: {
      ...columns,
      caption:
        `Values by column, around the worst one, at position ${detail.position}${token(detail.position)}` +
        (broken ? `. ${broken} of the engine's are NaN, infinite or masked` : ""),
      lines: ["reference", "engine", "cause"].map((side) => [side, side, detail[side]]),
    },
    distance: {
      ...columns,
      caption: "The same, minus the reference",
      lines: ["engine", "cause"].map((side) => [side, side, detail[`${side}_distance`]]),
    },
    by_position: profile("position", detail.by_position, detail.positions),
    by_head: profile("head", detail.by_head),
    by_channel: profile(channel, detail.by_channel),
  };
}

function drawPlot(id, { axis, x, lines, ratios }) {
  const traces = lines.map(([name, look, values]) => ({
    ...style(look),
    name,
    x,
    y: ratios ? floored(values, 0.1) : values,
    customdata: values,
    text: x.map((position) => (axis === "position" ? plain(token(position)) : "")),
    hovertemplate: "%{customdata}%{text}",
  }));
  const noise = { type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line: { color: colour("reference"), width: 1, dash: "dot" } };
  return draw(id, traces, {
    x: x.length < 9 ? { tickvals: x } : {},
    y: ratios ? decades([0.1, 10, ...traces.flatMap((trace) => trace.y)]) : {},
    shapes: ratios ? [noise] : [],
    showlegend: id === "values",
  });
}

async function drawDetail() {
  const node = data.nodes[selected];
  const panel = byId("detail");
  const faults = node.findings.length ? `: fault ${node.findings.join(" and fault ")}` : "";
  panel.hidden = false;
  panel.querySelector("h2").textContent = `${node.name} ${node.status.replace("unjudged", "was not judged")}${faults}`;
  const facts = Object.entries(node.facts).flatMap(([label, text]) => [element("dt", label), element("dd", text)]);
  panel.querySelector("dl").replaceChildren(...facts);
  for (const part of panel.querySelectorAll(".plots, #numbers")) part.hidden = !node.detail;
  if (!node.detail) return;
  const plots = Object.entries(describePlots(node.detail));
  // Every figure is shown or hidden before any is drawn, since that sets the widths of the others.
  for (const [id, plot] of plots) byId(id).parentElement.hidden = !plot;
  const tables = [];
  const drawn = plots.filter(([, plot]) => plot).map(([id, plot]) => {
    plot.lines = plot.lines.filter(([, , values]) => values);
    byId(id).previousElementSibling.textContent = plot.caption;
    tables.push(table([[plot.axis, ...plot.x], ...plot.lines.map(([name, , values]) => [name, ...values])], plot.caption));
    return drawPlot(id, plot);
  });
  byId("numbers").lastElementChild.replaceChildren(...tables);
  await Promise.all(drawn);
}

// The map is one tab stop, so the keyboard can get past it.
function makeTabStop(cell) {
  byId("map").querySelector("[tabindex='0']")?.setAttribute("tabindex", "-1");
  cell.tabIndex = 0;
}

async function select(index, reveal = true) {
  const cell = cells.find((each) => Number(each.dataset.node) === index);
  byId("map").querySelector("[aria-current]")?.removeAttribute("aria-current");
  cell.setAttribute("aria-current", "true");
  makeTabStop(cell);
  selected = index;
  await drawDetail();
  if (reveal) (byId("values") ?? byId("detail")).scrollIntoView({ block: "nearest" });
}

function moveFocus(event) {
  const from = event.target.closest("td");
  const buttons = (row) => [...row.querySelectorAll("button")];
  const own = buttons(from.parentElement);
  const offset = (cell) => Math.abs(cell.parentElement.cellIndex - from.cellIndex);
  const nearest = (row) => row && buttons(row).sort((one, other) => offset(one) - offset(other))[0];
  const moves = {
    ArrowLeft: () => own[own.indexOf(event.target) - 1],
    ArrowRight: () => own[own.indexOf(event.target) + 1],
    ArrowUp: () => nearest(from.parentElement.previousElementSibling),
    ArrowDown: () => nearest(from.parentElement.nextElementSibling),
    Home: () => own[0],
    End: () => own.at(-1),
  };
  if (!(event.key in moves) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const target = moves[event.key]();
  if (!target) return;
  makeTabStop(target);
  target.focus();
}

const depth = await drawDepth();
if (cells.length) {
  document.addEventListener("click", ({ target }) => {
    const index = target.dataset?.node ?? target.dataset?.show;
    if (index !== undefined) select(Number(index));
  });
  byId("map").addEventListener("keydown", moveFocus);
  depth.on("plotly_click", ({ points }) => select(points[0].x));
  const pairs = data.nodes.map((node) => [node.name, node.facts["Engine's name"] ?? "", node.facts.Captured, node.status]);
  byId("names").addEventListener("toggle", ({ target }) => {
    target.lastElementChild.replaceChildren(table([["Node", "Engine's name", "Captured", "Status"], ...pairs]));
  });
  const evidence = document.querySelector("[data-show]");
  await select(evidence ? Number(evidence.dataset.show) : data.nodes.length - 1, false);
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  drawDepth();
  if (selected !== null) drawDetail();
});
document.body.dataset.ready = "true";
