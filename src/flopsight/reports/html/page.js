// Draws each chart from the JSON that follows it, in the colours of the current theme.
function draw() {
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(name).trim();
  const resolveColours = (key, value) => {
    const resolve = (item) => (typeof item === "string" ? colour(item) || item : item);
    if (!key.endsWith("color")) return value;
    return Array.isArray(value) ? value.map(resolve) : resolve(value);
  };
  const axis = {
    gridcolor: colour("--line"), zerolinecolor: colour("--plain"), zeroline: false,
    automargin: true, fixedrange: true, color: colour("--soft"),
  };
  for (const chart of document.querySelectorAll(".chart")) {
    const { data, layout } = JSON.parse(chart.nextElementSibling.textContent, resolveColours);
    const fullLayout = {
      paper_bgcolor: colour("--paper"), plot_bgcolor: colour("--paper"), separators: ".,",
      font: { family: style.fontFamily, size: 13, color: colour("--ink") },
      margin: { l: 8, r: 16, t: 8, b: 8 },
      legend: { orientation: "h", x: 0, y: 1.04, yanchor: "bottom", traceorder: "normal" },
      ...layout, xaxis: { ...axis, ...layout.xaxis }, yaxis: { ...axis, ...layout.yaxis },
    };
    Plotly.react(chart, data, fullLayout, { displayModeBar: false, responsive: true, showTips: false });
  }
  document.body.dataset.drawn = "yes";
}

// Buttons do what dragging and a double click do, for a phone and for the keyboard.
function addZoomButtons(chart) {
  const { maxallowed: end } = chart.layout.xaxis;
  const buttons = document.createElement("p");
  buttons.className = "zoom";
  const moves = {
    "Zoom in": [0.25, -0.25], "Zoom out": [-0.5, 0.5], "Earlier": [-0.5, -0.5], "Later": [0.5, 0.5],
    "Whole": [-Infinity, Infinity],
  };
  for (const [name, [moveStart, moveEnd]] of Object.entries(moves)) {
    const button = buttons.appendChild(document.createElement("button"));
    button.textContent = name;
    button.addEventListener("click", () => {
      const [from, to] = chart.layout.xaxis.range;
      const width = Math.min(end, (to - from) * (1 + moveEnd - moveStart));
      const start = Math.max(0, Math.min(end - width, from + (to - from) * moveStart));
      Plotly.relayout(chart, { "xaxis.range": [start, start + width] });
    });
  }
  buttons.append("Or drag across a stretch.");
  chart.before(buttons);
}

// A hover has room for a short name. The whole one stays under the chart, where it can be copied.
function addWholeName(chart) {
  const shown = document.createElement("p");
  shown.className = "whole-name note";
  shown.textContent = "Point at a kernel, or tap it, to read its whole name here.";
  chart.parentElement.append(shown);
  const show = ({ points: [point] }) => {
    const name = document.createElement("code");
    name.textContent = chart.layout.meta.whole_names[point.customdata];
    shown.replaceChildren(name);
  };
  chart.on("plotly_hover", show);
  chart.on("plotly_click", show);
}

draw();
for (const chart of document.querySelectorAll(".chart")) {
  if (!chart.layout.xaxis.fixedrange) addZoomButtons(chart);
  if (chart.layout.meta?.whole_names) addWholeName(chart);
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
