// TFLOP/s against key length, and against arithmetic intensity.

const PANELS_PER_PAGE = 6;
const LEFT_LINE = { dash: "dot", width: 1 };

function parseShape(shape) {
  const sizes = shape.match(/^[([](.*)[)\]]$/)?.[1].split(",").map(Number);
  if (sizes?.length !== 6 || !sizes.every((size) => Number.isInteger(size) && size > 0)) return;
  const [batch, heads, queries, kvHeads, keys, dim] = sizes;
  return { batch, heads, queries, kvHeads, keys, dim };
}

function resultLines(series, result) {
  const figures = `${formatNumber(result.tflops)} TFLOP/s, ${formatNumber(result.latency)} µs`;
  return [named(series.provider), series.case, figures];
}

function throughputTab(view) {
  const points = view.series.flatMap((series) => {
    const shape = parseShape(series.shape);
    return [...new Set([view.left, view.right])].flatMap((run) => {
      const result = resultOf(series, run);
      const point = { series, shape, run, x: shape?.keys, y: result.tflops ?? null };
      if (!shape) return [];
      if (result.tflops) return [{ ...point, lines: [...resultLines(series, result), run.label] }];
      const other = resultOf(series, run === view.left ? view.right : view.left);
      if (result.latency || !(result.status || other.tflops)) return [];
      const status = result.status ? statusText(result) : "not measured";
      const lines = [named(series.provider), series.case, status, run.label];
      const isLost = run === view.right && other.tflops;
      return [{ ...point, lines, isMarked: Boolean(isBroken(result) || isLost), status }];
    });
  });
  const hasCounts = view.device.series.some((series) => series.work.some((work) => work.flops));
  const drawn = panels(points).filter(([, group]) => group.some((x) => x.y || x.isMarked));
  if (!hasCounts || !drawn.length) {
    return [emptyState("Nothing to draw: this chart needs FLOP counts and shapes of six sizes.")];
  }
  const losses = (group) => group.filter((point) => point.isMarked && point.run === view.right);
  drawn.sort(([, a], [, b]) => Math.sign(losses(b).length) - Math.sign(losses(a).length));
  const [shown, above, below] = paginate(view, drawn, PANELS_PER_PAGE);
  const panel = ([title, group]) =>
    box("card", heading(title), lengthPlot(view, group), ...losses(group).map((x) =>
      note(`✕ ${named(x.series.provider)} at ${x.x} keys: ${x.status}`),
    ));
  return [
    above,
    box("panels", ...shown.map(panel)),
    note("Solid lines are the right run, and dotted lines the left. "
      + "A cross marks a result that is broken or missing."),
    below,
  ];
}

// Sweeps often shrink the batch as keys grow, so batches part only where they share a length.
function panels(points) {
  const title = ({ series, shape }) => [
    named(series.variant), named(series.dtype), series.pass,
    `heads ${shape.heads}/${shape.kvHeads}`, `dim ${shape.dim}`,
    `Lq = ${shape.queries === shape.keys ? "Lk" : shape.queries}`,
  ].join(" · ");
  const count = (group, property) => new Set(group.map(property)).size;
  return [...Map.groupBy(points, title)].flatMap(([name, group]) =>
    count(group, (point) => `${point.x} ${point.shape.batch}`) > count(group, (point) => point.x)
      ? [...Map.groupBy(group, (point) => `${name} · batch ${point.shape.batch}`)]
      : [[name, group]],
  );
}

function lengthPlot(view, points) {
  points.sort((a, b) => a.x - b.x);
  const traces = view.device.providers.flatMap((provider) => {
    const byRun = Map.groupBy(points.filter((x) => x.series.provider === provider), (x) => x.run);
    return [...byRun].flatMap(([run, line]) => {
      const isRight = run === view.right;
      const color = providerColor(view, provider);
      const marked = line.filter((point) => point.isMarked);
      if (!marked.length && !line.some((point) => point.y)) return [];
      return [
        trace(provider, line, {
          mode: "lines+markers",
          showlegend: isRight || !byRun.get(view.right)?.some((x) => x.y || x.isMarked),
          line: { color, ...(isRight ? {} : LEFT_LINE) },
          marker: { symbol: isRight ? "circle" : "circle-open" },
        }),
        { ...gapMarks(marked, color), opacity: isRight ? 1 : 0.4 },
      ];
    });
  });
  const tickvals = [...new Set(points.map((point) => point.x))];
  const ticktext = tickvals.map((keys) => (keys % 1024 ? `${keys}` : `${keys / 1024}k`));
  return plot(traces, {
    xaxis: axis("Key length", { type: "log", tickvals, ticktext, fixedrange: true }),
    yaxis: axis("TFLOP/s", { rangemode: "tozero", fixedrange: true }),
  });
}

function rooflineTab(view) {
  const points = view.series.flatMap((series) => {
    const result = resultOf(series, view.right);
    if (!result.intensity) return [];
    return [{ series, x: result.intensity, y: result.tflops, lines: resultLines(series, result) }];
  });
  if (!points.length) {
    return [emptyState("Nothing to draw: this chart needs FLOP and byte counts in the right run.")];
  }
  const traces = [...Map.groupBy(points, (point) => point.series.provider)].map(([provider, own]) =>
    trace(provider, own, {
      mode: "markers",
      marker: { color: providerColor(view, provider), size: 8, opacity: 0.75 },
    }),
  );
  const dtick = isNarrow() ? 1 : "D2";
  const limits = roofs(view.right, points.map((point) => point.x).sort((a, b) => a - b));
  return [box("card",
    heading(`Roofline of ${view.right.label}`),
    plot([...traces, ...limits], {
      xaxis: axis("FLOPs per byte", { type: "log", dtick, tickformat: ",~r" }),
      yaxis: axis("TFLOP/s", { type: "log", tickformat: ",~r" }),
    }),
    note(limits.length
      ? "The roofs are rates that the run measured, not the device's rated peaks."
      : "This run recorded no copy or matrix product rate, so there are no roofs."),
  )];
}

function roofs({ copyRate, productRate }, intensities) {
  const ridge = copyRate && productRate ? productRate / copyRate : undefined;
  const least = Math.min(intensities[0], ridge ?? Infinity) / 2;
  const most = Math.max(intensities.at(-1), ridge ?? 0) * 2;
  const roof = (name, ends, rate, dash) =>
    trace(name, ends.map((x) => ({ x, y: rate(x) / 1e12, lines: [name] })), {
      mode: "lines",
      line: { color: GUIDE, width: 1.5, dash },
    });
  return [
    copyRate && roof(`copy, ${formatNumber(copyRate / 1e9)} GB/s`,
      [least, ridge ?? most], (x) => x * copyRate, "dash"),
    productRate && roof(`matrix product, ${formatNumber(productRate / 1e12)} TFLOP/s`,
      [ridge ?? least, most], () => productRate, "solid"),
  ].filter(Boolean);
}
