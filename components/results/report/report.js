// Draws each figure from the charts inside it, one for each unit. A folded one is drawn when it is opened.
const hollow = (symbol, color) => ({ mode: "markers", marker: { symbol, size: 9, color: "white", line: { color, width: 1.5 } } });
const STYLES = {
  measured: color => ({ mode: "lines+markers", line: { color, width: 1.5 } }),
  logged: color => ({ mode: "markers", marker: { color, size: 4, opacity: 0.5 } }),
  fit: color => ({ mode: "lines", line: { color } }),
  stop: color => ({ mode: "markers", marker: { symbol: "x", size: 8, color } }),
  faint: color => ({ mode: "lines", line: { color, width: 1 }, zorder: -1 }),
  forecast: color => ({ mode: "lines", line: { color, dash: "dash" } }),
  stored: color => hollow("diamond", color),
  base: color => ({ mode: "lines", line: { color, dash: "dot", width: 1 } }),
  stage: color => ({ mode: "markers", marker: { symbol: "line-ns-open", size: 28, color } }),
  decay: color => hollow("triangle-up", color),
  solid: color => ({ mode: "lines+markers", line: { color } }),
  dashed: color => ({ mode: "lines", line: { color, dash: "dash" } }),
};

// Plotly reads tags in any text.
const asText = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("\n", "<br>");

function* tracesOf({ name, colour, series }) {
  const shared = { name: asText(name), legendgroup: name, showlegend: false };
  for (const [index, { role, x, y, low, high, notes }] of series.entries()) {
    // Measured scores are joined by a line of their own.
    if (role === "fit" && series[0].role === "measured") continue;
    const trace = { ...shared, ...STYLES[role](colour), x, y, hovertext: notes.map(asText), hoverinfo: notes.length ? "text" : "x+y+name", showlegend: !index };
    if (role === "measured") {
      const array = high.map((each, at) => each - y[at]), arrayminus = low.map((each, at) => y[at] - each);
      trace.error_y = { array, arrayminus, color: colour, thickness: 1, width: 0 };
    } else if (low.length && trace.line) {
      const outline = { x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()] };
      yield { ...shared, ...outline, mode: "none", fill: "toself", fillcolor: colour, opacity: 0.13, hoverinfo: "skip" };
    }
    yield trace;
  }
}

function draw(figure) {
  const charts = JSON.parse(figure.querySelector("script").textContent);
  const canvas = figure.querySelector(".canvas");
  const buttons = figure.querySelectorAll("button");
  const hidden = new Set();

  function show(axis) {
    const chart = charts[axis];
    const traces = chart.groups.flatMap(group => [...tracesOf(group)]).map(trace => ({ ...trace, visible: hidden.has(trace.legendgroup) ? "legendonly" : true }));
    const frame = { automargin: true, gridcolor: "#e9e9e9", zeroline: false, fixedrange: matchMedia("(hover: none)").matches };
    const layout = {
      margin: { l: 0, r: 8, t: 8, b: 0 },
      font: { family: "system-ui, sans-serif", size: 12 },
      hovermode: "closest",
      showlegend: figure.classList.contains("with-legend"),
      legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", maxheight: 0.25, tracegroupgap: 0 },
      xaxis: { ...frame, title: { text: asText(chart.x_label), standoff: 6 }, type: chart.log_x ? "log" : "linear", ...ticks(chart, traces) },
      yaxis: { ...frame, title: { text: asText(chart.y_label), standoff: 12 }, rangemode: chart.from_zero ? "tozero" : "normal" },
    };
    if (chart.limits) {
      const [left, right, bottom, top] = chart.limits, margin = 0.04 * (top - bottom) || 0.05;
      layout.xaxis.range = [left, right];
      layout.yaxis.range = [bottom - margin, top + margin];
    }
    buttons.forEach(button => button.setAttribute("aria-pressed", button.value === axis));
    return Plotly.react(canvas, traces, layout, { displayModeBar: false, responsive: true });
  }

  // Plotly's own log axis marks 2e14 as a bare 2.
  function ticks(chart, traces) {
    const places = traces.flatMap(trace => trace.x).filter(x => x > 0).map(Math.log10);
    if (!chart.log_x || !places.length) return {};
    const low = places.reduce((a, b) => Math.min(a, b)), high = places.reduce((a, b) => Math.max(a, b));
    const isRoomy = (high - low) * 170 < canvas.clientWidth || high - low < 1.5;
    const tickvals = [];
    for (let power = Math.floor(low); power <= high + 1; power++)
      for (const digit of isRoomy ? [1, 2, 5] : [1]) tickvals.push(Number(`${digit}e${power}`));
    const ticktext = tickvals.map(x => (x < 1e-3 || x >= 1e5 ? x.toExponential(0).replace("+", "") : x.toLocaleString("en")));
    return { tickvals, ticktext };
  }

  buttons.forEach(button => button.addEventListener("click", () => show(button.value)));
  show(figure.dataset.axis).then(() => canvas.on("plotly_restyle", () => {
    for (const trace of canvas.data) trace.visible === "legendonly" ? hidden.add(trace.legendgroup) : hidden.delete(trace.legendgroup);
  }));
}

// On a phone, a study's table that is too wide becomes a list, so that none of its columns is out of sight.
function stackWideTables() {
  const isPhone = matchMedia("(max-width: 30rem)").matches;
  for (const frame of document.querySelectorAll(".study .scroll")) {
    frame.classList.remove("stacked");
    if (!isPhone || frame.closest("details:not([open])") || frame.scrollWidth <= frame.clientWidth) continue;
    const headings = [...frame.querySelectorAll("th")].map(each => each.textContent);
    for (const cell of frame.querySelectorAll("td")) cell.dataset.heading = cell.colSpan > 1 ? "" : headings[cell.cellIndex];
    frame.classList.add("stacked");
  }
}

function drawWhatIsOpen() {
  stackWideTables();
  for (const figure of document.querySelectorAll("figure:not(.drawn)")) {
    if (figure.closest("details:not([open])")) continue;
    figure.classList.add("drawn");
    draw(figure);
  }
}

document.addEventListener("toggle", drawWhatIsOpen, true);
matchMedia("(max-width: 30rem)").addEventListener("change", stackWideTables);
drawWhatIsOpen();
