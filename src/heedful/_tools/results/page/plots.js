// What the charts share.

const COLORS = [
  "#2458c6", "#e07b00", "#1b9467", "#c2368f", "#7a55c7", "#1a9fbd", "#8c6239", "#6b7480",
];
const GUIDE = "#5f6b7a";
const isNarrow = () => matchMedia("(max-width: 760px)").matches; // as in style.css

// plotly reads some HTML in its labels, so every name passes through here.
function plotText(...lines) {
  const escape = (text) =>
    text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  return lines.map(escape).join("<br>");
}

function providerColor(view, provider) {
  return COLORS[view.device.providers.indexOf(provider) % COLORS.length];
}

// Each point is {x, y, lines}, where the lines are shown on hover.
function trace(name, points, style) {
  return {
    type: "scatter",
    name: plotText(named(name)),
    x: points.map((point) => point.x),
    y: points.map((point) => point.y),
    hovertext: points.map((point) => plotText(...point.lines)),
    hoverinfo: "text",
    ...style,
  };
}

// Crosses on the axis, where a line has a gap. Each point is {x, lines}.
function gapMarks(points, color) {
  return trace("not ok", points.map((point) => ({ ...point, y: 0 })), {
    mode: "markers", showlegend: false, cliponaxis: false, marker: { color, symbol: "x", size: 10 },
  });
}

const statusText = ({ status, reason }) => (reason ? `${status}: ${reason}` : status);

function axis(title, settings) {
  return {
    title: { text: title, standoff: 10 },
    gridcolor: "#edf0f4", linecolor: "#c6cdd7", zeroline: false, automargin: true,
    ...settings,
  };
}

// Drawn by `drawPlots`, once it is in the page and has a size.
function plot(traces, layout) {
  return Object.assign(box("plot"), { figure: { traces, layout } });
}

// plotly.js is slow to start, so it waits for the first chart.
function startPlotly() {
  const { text } = document.getElementById("plotly-source");
  document.head.append(element("script", { text }));
}

function drawPlots(view) {
  for (const node of document.querySelectorAll(".plot")) {
    if (!window.Plotly) startPlotly();
    const { traces, layout } = node.figure;
    const zoomable = !layout.xaxis.fixedrange;
    if (zoomable && view.zoom) {
      layout.xaxis.range = view.zoom.slice(0, 2);
      layout.yaxis.range = view.zoom.slice(2);
    }
    Plotly.newPlot(node, traces, {
      font: { family: "system-ui, sans-serif", size: 12, color: "#1c2430" },
      margin: { l: 56, r: 16, t: 30, b: 44 },
      dragmode: isNarrow() ? false : "zoom", // or a finger on a chart could not scroll the page
      hovermode: "closest",
      hoverlabel: { align: "left" },
      showlegend: true,
      legend: {
        orientation: "h", y: 1.02, yanchor: "bottom",
        itemclick: false, itemdoubleclick: false, // the filters do this, and the URL keeps them
      },
      ...layout,
    }, {
      responsive: true,
      displayModeBar: isNarrow() ? false : "hover",
      displaylogo: false,
      showTips: false,
      doubleClick: "autosize",
      modeBarButtons: [zoomable ? ["toImage", "zoom2d", "pan2d", "autoScale2d"] : ["toImage"]],
    });
    if (zoomable) node.on("plotly_relayout", () => rememberZoom(view, node.layout));
  }
}

function rememberZoom(view, { xaxis, yaxis }) {
  const ranges = [...xaxis.range, ...yaxis.range].map((x) => Number(x.toPrecision(6)));
  const zoom = xaxis.autorange && yaxis.autorange ? null : ranges.join();
  history.replaceState(null, "", hashWith(view, { zoom }));
}
