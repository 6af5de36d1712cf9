// What the page shows. It lives in the URL's hash, and whatever is absent or stale has a default.

const FILTERS = ["provider", "variant", "dtype", "pass"];
const AFRESH = { page: null, zoom: null };

function readView() {
  const hash = new URLSearchParams(location.hash.slice(1));
  // A URL cannot hold the lone surrogates that a file's name can.
  const pick = (name, options, id = (option) => option) =>
    options.find((option) => id(option).toWellFormed() === hash.get(name));
  const device = pick("device", DEVICES, (x) => x.name) ?? DEVICES[0];
  const pickRun = (side) => device.runs.find((run) => pick(side, run.files));
  const right = pickRun("right") ?? device.runs.at(-1);
  const left = pickRun("left") ?? device.runs[right.number - 1] ?? right;
  const filters = FILTERS.map((name) => {
    const options = distinct(device.series.map((series) => series[name]));
    return { name, options, value: pick(name, options) };
  });
  const series = device.series.filter((x) =>
    filters.every(({ name, value }) => value === undefined || x[name] === value),
  );
  const rivals = device.providers.filter((name) => !isOurs(name));
  const zoom = hash.get("zoom")?.split(",").map(Number);
  return {
    device, left, right, filters, series,
    tab: pick("tab", Object.keys(TABS)) ?? "speedup",
    baseline: pick("baseline", device.providers)
      ?? rivals.find((name) => name === "sdpa") ?? rivals[0] ?? device.providers[0],
    order: pick("order", Object.keys(ORDERS)) ?? "problems",
    case: pick("case", series, (x) => x.case)?.case,
    page: Math.max(1, parseInt(hash.get("page")) || 1),
    zoom: zoom?.length === 4 && zoom.every(Number.isFinite) ? zoom : undefined,
  };
}

// Names the device and runs too, so that a link means the same after more runs are added.
function hashWith(view, changes) {
  const hash = new URLSearchParams(location.hash.slice(1));
  const runs = { device: view.device.name, left: view.left.file, right: view.right.file };
  for (const [name, value] of Object.entries({ ...runs, ...changes })) {
    if (value === null || value === undefined) hash.delete(name);
    else hash.set(name, value);
  }
  return `#${hash}`;
}

function navigate(view, changes) {
  location.hash = hashWith(view, { ...AFRESH, ...changes });
}
