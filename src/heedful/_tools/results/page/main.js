// Draws the page from the view, at the start and whenever the hash changes.

const TABS = {
  speedup: ["Speed-up", speedupTab],
  throughput: ["Throughput", throughputTab],
  roofline: ["Roofline", rooflineTab],
  history: ["History", historyTab],
};

function renderControls(view) {
  const { device } = view;
  const extent = `${counted(device.runs.length, "run")} and ${counted(device.cases.size, "case")}`;
  byId("extent").textContent = device.name ? `${extent} on ${device.name}` : extent;
  fillSelect(byId("device"), view, DEVICES.map(({ name }) => [name, named(name)]), device.name);
  const runs = device.runs.map((run) => [run.file, run.label]).reverse();
  for (const side of ["left", "right"]) {
    fillSelect(byId(side), view, runs, view[side].file);
    const { files, versions } = view[side];
    byId(`${side}-details`).textContent = [...files, ...versions].join(" · ");
  }
  byId("swap").onclick = () => navigate(view, { left: view.right.file, right: view.left.file });
  for (const { name, options, value } of view.filters) {
    fillSelect(byId(name), view, [[undefined, "All"], ...options.map((x) => [x, named(x)])], value);
  }
  byId("tabs").replaceChildren(...Object.entries(TABS).map(([tab, [label]]) => {
    const id = `tab-${tab}`;
    const ariaCurrent = `${tab === view.tab}`;
    return Object.assign(link(view, { tab }, label, id), { id, ariaCurrent });
  }));
}

function render() {
  const view = readView();
  const focused = document.activeElement?.id;
  renderControls(view);
  document.querySelectorAll(".plot").forEach((node) => Plotly.purge(node));
  const content = view.series.length ? TABS[view.tab][1](view) : [emptyState(NO_MATCH)];
  byId("content").replaceChildren(...content);
  drawPlots(view);
  placeFocus(focused);
}

addEventListener("hashchange", render);
render();
