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
    Plotly.react(chart, data, fullLayout, { displayModeBar: false, responsive: true });
  }
  document.body.dataset.drawn = "yes";
}
draw();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
