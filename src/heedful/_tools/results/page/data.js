// The embedded results. A series is one provider on one case, over the runs of one device.

const DEVICES = JSON.parse(document.getElementById("data").textContent);
const NOTABLE = 1.05; // ratios nearer to 1 are not coloured or counted
const compareNames = new Intl.Collator("en", { numeric: true }).compare;
const distinct = (values) => [...new Set(values)].sort(compareNames);
const isOurs = (provider) => provider.startsWith("heedful");
// The code under test, as against its rivals: heedful's providers and a user's `module:function`.
const isTested = (provider) => isOurs(provider) || provider.includes(":");
const isBroken = ({ status }) => status !== undefined && status !== "unsupported";
const named = (name) => name || "(unnamed)";

for (const device of DEVICES) {
  device.runs.forEach((run, number) => Object.assign(run, { number }, runNames(run)));
  for (const runs of Map.groupBy(device.runs, (run) => run.label).values()) {
    if (runs.length > 1) runs.forEach((run) => (run.label += ` · ${run.file}`));
  }
  for (const series of device.series) {
    const parts = [series.variant, series.shape, series.dtype, series.pass];
    series.case = parts.map(named).join(" · ");
  }
  device.series.sort(
    (a, b) => compareNames(a.case, b.case) || compareNames(a.provider, b.provider),
  );
  device.cases = Map.groupBy(device.series, (series) => series.case);
  // Ours come first, so that they keep their colour whatever they are measured against.
  device.providers = distinct(device.series.map((series) => series.provider))
    .sort((a, b) => isOurs(b) - isOurs(a) || isTested(b) - isTested(a));
}

function runNames(run) {
  const [file] = run.files;
  const name = run.commit.replace(/^([0-9a-f]{8})[0-9a-f]+/, "$1") || file;
  const time = run.timestamp && new Date(run.timestamp * 1000).toJSON();
  const date = time && `${time.slice(0, 16).replace("T", " ")} UTC`;
  return { file, name, label: [name, run.branch, date].filter(Boolean).join(" · ") };
}

// Has a latency or a status, or neither where the run did not measure the series.
function resultOf(series, run) {
  const outcome = series?.outcomes[series.runs.indexOf(run.number)];
  if (outcome === undefined) return {};
  if (Array.isArray(outcome)) return { status: outcome[0], reason: outcome[1] };
  const { flops, bytes } = series.work.findLast((work) => work.since <= run.number);
  return {
    latency: outcome,
    tflops: flops ? flops / outcome / 1e6 : undefined,
    intensity: flops && bytes ? flops / bytes : undefined,
  };
}

// A run that repeats only a part of its commit's cases has not lost the others.
function isMissing(device, series, run) {
  const isAlike = (other) => other === run || (run.commit && other.commit === run.commit);
  return !series.runs.some((number) => isAlike(device.runs[number]));
}

function speedUp(from, to) {
  return from.latency && to.latency ? from.latency / to.latency : undefined;
}
