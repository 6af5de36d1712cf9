// One case over all of a device's runs, and the list of every step.

const MOST_TICKS = 10;
const MOST_VERSION_LABELS = 8;

function historyTab(view) {
  const size = (step) => Math.abs(Math.log(step.before / step.after));
  const steps = view.series
    .flatMap((series) => series.steps.map((step) => ({ series, ...step })))
    .sort((a, b) => b.run - a.run || size(b) - size(a));
  const chosen = view.case ?? (steps[0]?.series ?? view.series[0]).case;
  const cases = [...Map.groupBy(view.series, (series) => series.case)].map(([name, all]) => {
    const count = all.flatMap((series) => series.steps).length;
    return [name, count ? `${name} (${counted(count, "step")})` : name];
  });
  return [
    box("card",
      box("fields", picker(view, "case", "Case", cases, chosen)),
      historyPlot(view, view.series.filter((series) => series.case === chosen)),
      note("Triangles mark steps, dotted lines new versions, and crosses results that were not ok. "
        + "The left and right runs are shaded."),
    ),
    box("card", heading("Steps, newest first"), ...stepsTable(view, steps)),
  ];
}

function historyPlot(view, shown) {
  const { runs } = view.device;
  const ticks = runs.filter((run) => run.number % Math.ceil(runs.length / MOST_TICKS) === 0);
  const upgrades = runs.filter((run) => run.versionChanges.length);
  const rule = ({ number }, line) =>
    ({ type: "line", x0: number, x1: number, yref: "paper", y0: 0, y1: 1, layer: "below", line });
  return plot(shown.flatMap((series) => historyTraces(view, series)), {
    xaxis: axis("Run", {
      tickvals: ticks.map((run) => run.number),
      ticktext: ticks.map(({ name }) => plotText(name.length > 24 ? `…${name.slice(-23)}` : name)),
      showgrid: false,
    }),
    yaxis: axis("Median latency, µs", { rangemode: "tozero" }),
    shapes: [
      ...[view.left, view.right].map((run) => rule(run, { color: "#dfe8fa", width: 8 })),
      ...upgrades.map((run) => rule(run, { color: GUIDE, width: 1, dash: "dot" })),
    ],
    annotations: upgrades.map((run) => ({
      x: run.number, xanchor: "right", yref: "paper", y: 0.04, yanchor: "bottom",
      text: upgrades.length > MOST_VERSION_LABELS ? "◆" : plotText(...run.versionChanges),
      hovertext: plotText(run.label, ...run.versionChanges),
      textangle: -90, align: "left", showarrow: false, font: { size: 11, color: GUIDE },
    })),
  });
}

function historyTraces(view, series) {
  const color = providerColor(view, series.provider);
  const point = (x, y, text) => {
    const run = view.device.runs[x];
    return { x, y, lines: [named(series.provider), run.label, text, ...run.versionChanges] };
  };
  const results = series.runs.map((x) => ({ x, ...resultOf(series, view.device.runs[x]) }));
  const line = results.map(({ x, latency }) =>
    point(x, latency ?? null, `${formatNumber(latency)} µs`),
  );
  const failures = results
    .filter((result) => result.status)
    .map(({ x, status, reason }) => point(x, 0, reason ? `${status}: ${reason}` : status));
  const steps = series.steps.map(({ run, before, after }) =>
    point(run, after, `step from ${formatNumber(before)} to ${formatNumber(after)} µs`),
  );
  const slower = series.steps.map((step) => step.after > step.before);
  const marks = { mode: "markers", showlegend: false, cliponaxis: false };
  return [
    trace(series.provider, line, {
      mode: "lines+markers",
      line: { color, width: 1.5 },
      marker: { size: 4 },
    }),
    trace("not ok", failures, { ...marks, marker: { color, symbol: "x", size: 8 } }),
    trace("steps", steps, {
      ...marks,
      marker: {
        size: 15,
        symbol: slower.map((x) => (x ? "triangle-up" : "triangle-down")),
        color: slower.map((x) => (x ? "#b3261e" : "#15703c")),
        line: { color: "white", width: 1 },
      },
    }),
  ];
}

function stepsTable(view, steps) {
  if (!steps.length) return [box("empty", "No steps. Finding one takes at least six runs.")];
  const [shown, pager] = paginate(view, steps, ROWS_PER_PAGE);
  const columns = [
    ["First run", (step) => view.device.runs[step.run].name],
    ...caseColumns(view),
    ["Provider", (step) => named(step.series.provider)],
    ["Before, µs", (step) => formatNumber(step.before), "number"],
    ["After, µs", (step) => formatNumber(step.after), "number"],
    ["Speed-up", (step) => ratioText(step.before / step.after), "number"],
    ["New versions", (step) => versionsNewAt(view.device, step).join(", ") || "–"],
  ];
  return [table("steps", columns, shown), pager];
}

// Includes those of the runs just before the step in which the series has no time.
function versionsNewAt(device, { series, run }) {
  const previous = series.runs.findLast((x) => x < run && resultOf(series, device.runs[x]).latency);
  return device.runs.slice(previous + 1, run + 1).flatMap((x) => x.versionChanges);
}
