// Draws the charts with plotly.js. The legends are plain HTML, which wraps and scrolls.

const DASHES = ["", "2,3", "7,3", "9,3,2,3", "13,4", "9,3,2,3,2,3"];
const GLYPHS = { "circle": "", "square": "■ ", "diamond": "◆ ", "triangle-up": "▲ ", "star": "★ " };
const SYMBOLS = Object.keys(GLYPHS);
const MAX_MARKERS = 30; // on one line
const DOUBLE_CLICK_MS = 300;
const RED = "#b91c1c";
const PLOT_CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  doubleClickDelay: DOUBLE_CLICK_MS,
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
};

// Plotly reads some HTML tags and entities in its texts.
const asPlotlyText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const lineName = (line) => (severalRuns ? `${report.runs[line.run].name}: ${line.label}` : line.label);

// With several runs, colours tell the runs apart, and dashes and markers the metrics.
function styleOf(line) {
  const pattern = severalRuns ? line.style : Math.floor(line.style / COLOURS.length);
  return {
    colour: colourOf(severalRuns ? line.run : line.style),
    dashes: DASHES[pattern % DASHES.length],
    symbol: SYMBOLS[Math.floor(pattern / DASHES.length) % SYMBOLS.length],
  };
}

function lineTrace(line, index) {
  const { colour, dashes, symbol } = styleOf(line);
  const hasGaps = line.values.includes(null); // A value between two gaps is only seen as a marker.
  const hasMarkers = hasGaps || line.steps.length <= MAX_MARKERS || symbol !== "circle";
  return {
    meta: index,
    name: asPlotlyText(lineName(line)),
    x: line.steps,
    y: line.values,
    mode: hasMarkers ? "lines+markers" : "lines",
    line: { color: colour, width: 1.4, dash: dashes ? dashes.replace(/\d+/g, "$&px") : "solid" },
    marker: { size: hasGaps ? 3 : 5, symbol, maxdisplayed: hasGaps ? 0 : MAX_MARKERS },
    hovertemplate: "%{fullData.name}<br>step %{x}: %{y:.6~g}<extra></extra>",
  };
}

// A NaN leaves a gap in its line, and gets a cross at the top of the chart.
function nanTraces(line, index) {
  const steps = line.steps.filter((_, place) => line.values[place] === null);
  if (!steps.length) return [];
  return [{
    meta: index,
    name: asPlotlyText(lineName(line)),
    x: steps,
    y: steps.map(() => 0.96),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x", size: 8, color: severalRuns ? colourOf(line.run) : RED },
    hovertemplate: "%{fullData.name}<br>step %{x}: NaN<extra></extra>",
  }];
}

// Every chart marks a finding's step, and that of the finding's metric also names it.
function findingMarks(chart) {
  const shapes = [];
  const annotations = [];
  report.runs.forEach((run, index) => {
    const lines = chart.lines.filter((line) => line.run === index);
    const color = severalRuns ? colourOf(index) : RED;
    for (const { step, metric, title } of run.findings) {
      if (step === null || !lines.length) continue;
      const line = { color, width: 1, dash: "dot" };
      shapes.push({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line });
      if (!lines.some((each) => each.metric === metric)) continue;
      annotations.push({
        x: step, y: 1, yref: "paper", yanchor: "bottom", showarrow: false,
        text: "▼", hovertext: asPlotlyText(title), font: { color },
      });
    }
  });
  return { shapes, annotations };
}

function baseLayout() {
  return {
    margin: { l: 10, r: 14, t: 22, b: 10 },
    font: { family: "system-ui, sans-serif", size: 11 },
    showlegend: false,
    hovermode: "closest",
  };
}

function addLegendEntry(legend, text, { colour, dashes, symbol }) {
  const entry = add(legend, "button");
  const svg = entry.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
  const stroke = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
  stroke.setAttribute("d", "M0 4H30");
  Object.assign(stroke.style, { stroke: colour, strokeWidth: 2, strokeDasharray: dashes });
  add(entry, "span", GLYPHS[symbol]).style.color = colour;
  add(entry, "span", text);
  entry.setAttribute("aria-pressed", "true");
  return entry;
}

function toggleOnClick(entry, plot, index) {
  entry.onclick = () => {
    const visible = entry.getAttribute("aria-pressed") === "false";
    entry.setAttribute("aria-pressed", String(visible));
    const traces = [...plot.data.keys()].filter((trace) => plot.data[trace].meta === index);
    Plotly.restyle(plot, { visible }, traces);
  };
}

// A click waits for a moment, since it may be the first half of a double click. Plotly's own
// click event is lost if the mouse has only just moved, so the last hovered point is used.
function openSamplesOnClick(plot, chart) {
  let timer;
  let point;
  plot.on("plotly_hover", ({ points }) => { point = points[0]; });
  plot.addEventListener("click", (event) => {
    clearTimeout(timer);
    if (!point || event.detail > 1 || !event.target.matches(".nsewdrag")) return;
    const { x, data } = point;
    const line = chart.lines[data.meta];
    timer = setTimeout(() => openSamples(report.runs[line.run], x, line.metric), DOUBLE_CLICK_MS);
  });
  plot.on("plotly_doubleclick", () => clearTimeout(timer));
}

function describeLast(line) {
  const step = line.steps.at(-1);
  const last = `last ${number(line.values.at(-1))}`;
  return step < report.runs[line.run].last_step ? `${last} at step ${step}` : last;
}

function valueAxis(chart) {
  const isConstant = new Set(chart.lines.flatMap((line) => line.values)).size === 1;
  return {
    type: chart.logarithmic ? "log" : "linear",
    rangemode: isConstant ? "tozero" : "normal", // Otherwise 1e-6 would lie between -1 and 1.
    tickformat: ".6~g",
    zeroline: false,
    automargin: true,
  };
}

function prepareLines(chart, plot, legend) {
  plot.style.height = "240px";
  chart.lines.forEach((line, index) => {
    const entry = addLegendEntry(legend, `${lineName(line)}, ${describeLast(line)}`, styleOf(line));
    entry.classList.toggle("not-finite", line.values.at(-1) === null);
    toggleOnClick(entry, plot, index);
  });
  const lastStep = Math.max(...chart.lines.map((line) => line.steps.at(-1)));
  const layout = {
    ...baseLayout(),
    ...findingMarks(chart),
    margin: { l: 52, r: 14, t: 22, b: 36 },
    hoverdistance: -1, // Anywhere in the chart stands for the nearest point.
    xaxis: { title: { text: "step", standoff: 4 }, zeroline: false, dtick: lastStep < 8 ? 1 : undefined },
    yaxis: valueAxis(chart),
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
  };
  return async () => {
    const traces = [...chart.lines.map(lineTrace), ...chart.lines.flatMap(nanTraces)];
    await Plotly.newPlot(plot, traces, layout, PLOT_CONFIG);
    openSamplesOnClick(plot, chart);
  };
}

function prepareBars(chart, plot, legend) {
  plot.style.height = `${60 + 20 * chart.labels.length * chart.bars.length}px`;
  const traces = chart.bars.map((values, index) => ({
    meta: index,
    name: asPlotlyText(report.runs[index].name),
    type: "bar",
    orientation: "h",
    x: values,
    y: chart.labels,
    text: values.map((value) => (value === null ? "" : number(value))),
    marker: { color: colourOf(index) },
    hovertemplate: "%{fullData.name}<br>%{y}: %{x:.6~g}<extra></extra>",
  }));
  if (severalRuns) {
    report.runs.forEach((run, index) => {
      toggleOnClick(addLegendEntry(legend, run.name, { colour: colourOf(index), dashes: "" }), plot, index);
    });
  }
  const layout = {
    ...baseLayout(),
    xaxis: { automargin: true },
    yaxis: { automargin: true, autorange: "reversed", ticksuffix: " " },
  };
  return () => Plotly.newPlot(plot, traces, layout, PLOT_CONFIG);
}

// Lays all charts out at once, and draws one at a time, so that the page responds meanwhile.
async function showCharts() {
  const drawings = [];
  for (const section of ["curves", "costs"]) {
    for (const chart of report[section]) {
      const cell = add(byId(section), "div", "", "chart");
      add(cell, "h3", chart.title);
      const plot = add(cell, "div", "", "plot");
      const legend = add(cell, "div", "", "legend");
      const prepare = chart.lines ? prepareLines : prepareBars;
      drawings.push(prepare(chart, plot, legend));
    }
  }
  for (const draw of drawings) {
    await new Promise((resolve) => setTimeout(resolve));
    await draw();
  }
  document.body.dataset.drawn = "true";
}
