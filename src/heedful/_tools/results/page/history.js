// One case over all of a device's runs, and the lists of what broke and of every step.

const MOST_TICKS = 10;
const MOST_VERSION_LABELS = 8;

function historyTab(view) {
  const size = (step) => Math.abs(Math.log(step.before / step.after));
  const oursFirst = (a, b) => isTested(b.series.provider) - isTested(a.series.provider);
  const steps = view.series
    .flatMap((series) => series.steps.map((step) => ({ series, ...step })))
    .sort((a, b) => oursFirst(a, b) || b.run - a.run || size(b) - size(a));
  const losses = view.series
    .flatMap((series) => lossOf(view.device, series) ?? [])
    .sort((a, b) => oursFirst(a, b) || b.run - a.run);
  const foremost = [...losses, ...steps].sort(oursFirst)[0]?.series ?? view.series[0];
  const chosen = view.case ?? foremost.case;
  const cases = [...Map.groupBy(view.series, (series) => series.case)].map(([name, all]) => {
    const count = all.flatMap((series) => series.steps).length;
    return [name, count ? `${name} (${counted(count, "step")})` : name];
  });
  const shown = view.series.filter((series) => series.case === chosen);
  const unplaced = view.device.runs.filter((run) => run.commit && !run.isPlaced).length;
  return [
    box("card",
      box("fields", picker(view, "case", "Case", cases, chosen)),
      historyPlot(view, shown),
      note("Triangles mark steps, dotted lines new versions, and crosses results with no time. "
        + "The left and right runs are shaded."),
      unplaced ? note(`For ${counted(unplaced, "run")}, the time of measuring stands in for the `
        + "order of commits. Run heedful report in the repository that has them.") : "",
      valuesTable(view, shown),
    ),
    ...changeTables(view, losses, steps),
  ];
}

const lastTimed = (device, series, before = Infinity) =>
  device.runs[series.runs.findLast((x) => x < before && resultOf(series, device.runs[x]).latency)];

// Where a series that once had a time has none in the newest run: the first run without one.
function lossOf(device, series) {
  const [good, newest] = [lastTimed(device, series), device.runs.at(-1)];
  const result = resultOf(series, newest);
  if (!good || !(result.status || isMissing(device, series, newest))) return;
  const run = result.status
    ? series.runs.find((x) => x > good.number)
    : device.runs.find((x) => x.number > good.number && isMissing(device, series, x)).number;
  return { series, run, result: result.status ? result : { status: "missing" } };
}

function historyPlot(view, shown) {
  const { runs } = view.device;
  const spacing = Math.ceil(runs.length / (isNarrow() ? MOST_TICKS / 2 : MOST_TICKS));
  const ticks = runs.filter((run) => run.number % spacing === (runs.length - 1) % spacing);
  const upgrades = runs.filter((run) => run.versionChanges.length);
  const rule = ({ number }, line) =>
    ({ type: "line", x0: number, x1: number, yref: "paper", y0: 0, y1: 1, layer: "below", line });
  return plot(shown.flatMap((series) => historyTraces(view, series)), {
    xaxis: axis("Run", {
      tickvals: ticks.map((run) => run.number),
      ticktext: ticks.map(({ name }) => plotText(name.length > 24 ? `…${name.slice(-23)}` : name)),
      showgrid: false,
      tickangle: isNarrow() ? -45 : "auto",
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
  const loss = lossOf(view.device, series);
  const vanished = loss?.result.status === "missing" ? [{ x: loss.run, ...loss.result }] : [];
  const failures = [...results, ...vanished]
    .filter((result) => result.status)
    .map((result) => point(result.x, 0, statusText(result)));
  const steps = series.steps.map(({ run, before, after }) =>
    point(run, after, `step from ${formatNumber(before)} to ${formatNumber(after)} µs`),
  );
  const slower = series.steps.map((step) => step.after > step.before);
  return [
    trace(series.provider, line, {
      mode: "lines+markers",
      line: { color, width: 1.5 },
      marker: { size: 4 },
    }),
    gapMarks(failures, color),
    trace("steps", steps, {
      mode: "markers", showlegend: false, cliponaxis: false,
      marker: {
        size: 15,
        symbol: slower.map((x) => (x ? "triangle-up" : "triangle-down")),
        color: slower.map((x) => (x ? "#b3261e" : "#15703c")),
        line: { color: "white", width: 1 },
      },
    }),
  ];
}

// The chart's numbers, for those with no pointer to hover with. Built when it is opened.
function valuesTable(view, shown) {
  const { runs } = view.device;
  const columns = [
    ["Run", (run) => run.label, "name"],
    ...shown.map((series) =>
      [`${named(series.provider)}, µs`, (run) => resultCell(resultOf(series, run)), "number"],
    ),
  ];
  const details = element("details", {}, element("summary", { id: "show-values" }, "Values"));
  const fill = () => details.append(table("values", columns, runs.toReversed()));
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

// The two lists share their pages, so that what broke comes first however much there is of it.
function changeTables(view, losses, steps) {
  const [shown, above, below] = paginate(view, [...losses, ...steps], ROWS_PER_PAGE);
  const card = (id, title, rows, ...own) => {
    const columns = [
      ["First run", (row) => firstRunCell(view, row), "name"],
      ...caseColumns(view),
      ["Provider", (row) => named(row.series.provider), "name"],
      ...own,
      ["New versions", (row) => versionsNewAt(view.device, row).join(", ") || "–"],
    ];
    return rows.length ? box("card", heading(title), table(id, columns, rows)) : "";
  };
  return [
    above,
    card("losses", "Broken or missing in the newest run", shown.filter((row) => row.result),
      ["Now", (row) => resultCell(row.result, true)],
    ),
    card("steps", "Steps: ours, then those of rivals, newest first", shown.filter((row) => !row.result),
      ["Before, µs", (step) => formatNumber(step.before), "number"],
      ["After, µs", (step) => formatNumber(step.after), "number"],
      ["Speed-up", (step) => ratioText(step.before / step.after), "number"],
    ),
    steps.length ? "" : emptyState("No steps. Finding one takes at least four runs."),
    below,
  ];
}

// Runs in which the series has no time share the blame, so the last that had one is named too.
function firstRunCell(view, { series, run, isConfirmed }) {
  const [good, first] = [lastTimed(view.device, series, run), view.device.runs[run]];
  const doubts = [
    isConfirmed === false && "unconfirmed",
    good.number < run - 1 && `no time since ${good.name}`,
    good.commit && good.commit === first.commit && "same commit as before",
  ];
  return box("", comparisonLink(view, good, first), ...doubts.filter(Boolean).map(note));
}

// Includes those of the runs just before the change in which the series has no time.
function versionsNewAt(device, { series, run }) {
  const since = lastTimed(device, series, run).number + 1;
  return device.runs.slice(since, run + 1).flatMap((x) => x.versionChanges);
}
