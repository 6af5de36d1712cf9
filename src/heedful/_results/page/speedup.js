// The table of the right run against the left one, and against a baseline provider.

// Rows without a ratio come last in either direction.
const byRatio = (name, sign) => (a, b) =>
  (a[name] === undefined) - (b[name] === undefined) || sign * (a[name] - b[name]) || 0;
const ORDERS = {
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
  const [shown, pager] = paginate(view, rows, ROWS_PER_PAGE);
  const providers = view.device.providers.map((name) => [name, named(name)]);
  const orders = Object.entries(ORDERS).map(([id, [label]]) => [id, label]);
  const columns = [
    ...caseColumns(view),
    ["Provider", providerCell],
    ["Left, µs", (row) => resultCell(row.left), "number"],
    ["Right, µs", (row) => resultCell(row.right), "number"],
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
      ),
      table("speedups", columns, shown),
      note("Times are medians. Above 1×, the right run is faster."),
      pager,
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
    overLeft: view.left === view.right ? undefined : speedUp(left, right),
    overBaseline: speedUp(resultOf(baseline, view.right), right),
    isBaseline: series.provider === view.baseline,
    isFastest: rivalLatencies.length > 0 && rivalLatencies.every((other) => right.latency < other),
  };
}

function providerCell({ series, isFastest }) {
  const badge = isFastest ? element("span", { className: "badge fastest" }, "fastest") : "";
  return element("span", {}, named(series.provider), badge);
}

function resultCell({ latency, status, reason }) {
  if (!status) return formatNumber(latency);
  const className = status === "unsupported" ? "badge" : "badge broken";
  return box("", element("span", { className }, status), reason ? note(reason) : "");
}

function summary(view, rows) {
  const ratios = (some, name) => some.map((row) => row[name]).filter(Boolean);
  const figure = (value, text) => box("card", element("strong", {}, value), note(text));
  const mean = (values, title) => {
    if (!values.length) return figure("–", `${title}: nothing to compare`);
    const logarithm = values.reduce((sum, value) => sum + Math.log(value), 0) / values.length;
    return figure(ratioText(Math.exp(logarithm)), `${title}, geometric mean of ${values.length}`);
  };
  const overLeft = ratios(rows, "overLeft");
  const faster = overLeft.filter((ratio) => ratio >= NOTABLE).length;
  const slower = overLeft.filter((ratio) => ratio <= 1 / NOTABLE).length;
  const broken = rows.filter(({ right }) => right.status && right.status !== "unsupported").length;
  const byProvider = Map.groupBy(rows.filter((row) => row.overBaseline), (x) => x.series.provider);
  return box("figures",
    mean(overLeft, "right over left"),
    figure(`${faster} / ${slower}`, "faster / slower by 5% or more"),
    figure(`${broken}`, "wrong or failed in the right run"),
    ...view.device.providers.filter((name) => byProvider.has(name)).map((name) => mean(
      ratios(byProvider.get(name), "overBaseline"),
      `${named(name)} over ${named(view.baseline)}`,
    )),
  );
}
