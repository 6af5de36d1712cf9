// The table of the right run against the left one, and against a baseline provider.

// Rows without a ratio come last in either direction.
const byRatio = (name, sign) => (a, b) =>
  (a[name] === undefined) - (b[name] === undefined) || sign * (a[name] - b[name]) || 0;
const isSlower = (row) => row.overLeft <= 1 / NOTABLE;
const PROBLEMS = [
  (row) => row.broke,
  (row) => row.vanished,
  (row) => isBroken(row.right),
  isSlower,
  () => true,
];
const urgency = (row) => PROBLEMS.findIndex((test) => test(row));
const byUrgency = (a, b) =>
  urgency(a) - urgency(b)
  || (urgency(a) < PROBLEMS.length - 1
    && (isTested(b.series.provider) - isTested(a.series.provider) || byRatio("overLeft", 1)(a, b)));
const ORDERS = {
  problems: ["Broken, missing and slower first", byUrgency],
  case: ["Case", () => 0],
  losses: ["Largest slowdown first", byRatio("overLeft", 1)],
  gains: ["Largest speed-up first", byRatio("overLeft", -1)],
  behind: ["Furthest behind the baseline first", byRatio("overBaseline", 1)],
};

function speedupTab(view) {
  const rows = view.series
    .map((series) => speedupRow(view, series))
    .filter((row) => [row.left, row.right].some((result) => result.latency || result.status))
    .sort(ORDERS[view.order][1]);
  if (!rows.length) return [emptyState("No measurement of these runs matches the filters.")];
  const [shown, above, below] = paginate(view, rows, ROWS_PER_PAGE);
  const providers = view.device.providers.map((name) => [name, named(name)]);
  const orders = Object.entries(ORDERS).map(([id, [label]]) => [id, label]);
  const columns = [
    ...caseColumns(view),
    ["Provider", providerCell, "name"],
    ["Left, µs", (row) => resultCell(row.left), "number"],
    ["Right, µs", rightCell, "number"],
    ["Over left", (row) => ratioText(row.overLeft), "number"],
    ["Over baseline", (x) => (x.isBaseline ? "baseline" : ratioText(x.overBaseline)), "number"],
    ["TFLOP/s", (row) => formatNumber(row.right.tflops), "number"],
  ];
  return [
    summary(view, rows),
    box("card",
      box("fields",
        picker(view, "baseline", "Baseline", providers, view.baseline),
        picker(view, "order", "Order", orders, view.order),
        above,
      ),
      table("speedups", columns, shown),
      note("Times are medians. Above 1×, the right run is faster."),
      below,
    ),
  ];
}

function speedupRow(view, series) {
  const [left, right] = [view.left, view.right].map((run) => resultOf(series, run));
  const rivals = view.device.cases.get(series.case).filter((other) => other !== series);
  const baseline = rivals.find((other) => other.provider === view.baseline);
  const rivalLatencies = rivals.map((other) => resultOf(other, view.right).latency).filter(Boolean);
  return {
    series, left, right,
    broke: Boolean(left.latency ? right.status : isBroken(right) && !isBroken(left)),
    vanished: Boolean(left.latency) && isMissing(view.device, series, view.right),
    overLeft: view.left === view.right ? undefined : speedUp(left, right),
    overBaseline: speedUp(resultOf(baseline, view.right), right),
    isBaseline: series.provider === view.baseline,
    isFastest: rivalLatencies.length > 0 && rivalLatencies.every((other) => right.latency < other),
  };
}

function providerCell({ series, isFastest }) {
  const mark = isFastest ? element("span", { className: "badge fastest" }, "fastest") : "";
  return element("span", {}, named(series.provider), mark);
}

function rightCell({ right, broke, vanished }) {
  return vanished ? badge("missing") : resultCell(right, broke || isBroken(right));
}

// No figure mixes providers. Rivals get theirs only where nothing of ours is shown.
function summary(view, rows) {
  const byProvider = Map.groupBy(rows, (row) => row.series.provider);
  const shown = view.device.providers.filter((name) => byProvider.has(name));
  const leading = shown.some(isTested) ? shown.filter(isTested) : shown;
  return box("figures", ...leading.flatMap((name) => figures(view, name, byProvider.get(name))));
}

function figures(view, provider, rows) {
  const ratios = (name) => rows.map((row) => row[name]).filter(Boolean);
  const figure = (value, text) =>
    box("card", element("strong", {}, value), note(`${named(provider)}: ${text}`));
  const mean = (values, title) => {
    if (!values.length) return figure("–", `${title}, nothing to compare`);
    const logarithm = values.reduce((sum, value) => sum + Math.log(value), 0) / values.length;
    return figure(ratioText(Math.exp(logarithm)), `${title}, geometric mean of ${values.length}`);
  };
  const faster = ratios("overLeft").filter((ratio) => ratio >= NOTABLE).length;
  const lost = rows.filter((row) => row.broke || row.vanished || isBroken(row.right)).length;
  const overBaseline = ratios("overBaseline");
  return [
    mean(ratios("overLeft"), "right over left"),
    figure(`${faster} / ${rows.filter(isSlower).length}`, "faster / slower by 5% or more"),
    figure(
      element("span", { className: lost ? "worse" : "" }, `${lost}`),
      "broken or missing in the right run",
    ),
    overBaseline.length ? mean(overBaseline, `over ${named(view.baseline)}`) : "",
  ];
}
