// Pieces of the page. Strings become text nodes, so no name is ever read as HTML.

const ROWS_PER_PAGE = 50;
const NO_MATCH = "No measurement matches these filters.";

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const box = (className, ...children) => element("div", { className }, ...children);
const note = (text) => element("p", { className: "note" }, text);
const heading = (text) => element("h2", {}, text);
const emptyState = (text) => box("card empty", text);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

const DIGITS = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  minimumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
const formatNumber = (value) => (value === undefined ? "–" : DIGITS.format(value));

function ratioText(ratio) {
  if (ratio === undefined) return "–";
  const className = ratio >= NOTABLE ? "better" : ratio <= 1 / NOTABLE ? "worse" : "";
  const digits = ratio < 0.1 ? ratio.toPrecision(2) : ratio.toFixed(2);
  return element("span", { className }, `${digits}×`);
}

function historyLink(view, series, text) {
  const href = hashWith(view, { ...AFRESH, tab: "history", case: series.case });
  return element("a", { href, title: "Show this case's history" }, text);
}

// `options` are [value, label] pairs, and a choice sets the hash's entry of the select's id.
function fillSelect(select, view, options, chosen) {
  select.replaceChildren(...options.map(([, label]) => new Option(label)));
  select.selectedIndex = options.findIndex(([value]) => value === chosen);
  select.onchange = () => navigate(view, { [select.id]: options[select.selectedIndex][0] });
  return select;
}

function picker(view, id, label, options, chosen) {
  return element("label", {}, label, fillSelect(element("select", { id }), view, options, chosen));
}

function paginate(view, items, size) {
  const last = Math.ceil(items.length / size);
  const page = Math.min(view.page, last);
  const start = (page - 1) * size;
  const shown = items.slice(start, start + size);
  const button = (id, label, to) =>
    element("button", {
      id,
      disabled: to < 1 || to > last,
      onclick: () => (location.hash = hashWith(view, { page: to })),
    }, label);
  const pager = box("pager",
    element("span", {}, `${start + 1}–${start + shown.length} of ${items.length}`),
    button("previous", "Previous", page - 1),
    button("next", "Next", page + 1),
  );
  return [shown, last > 1 ? pager : ""];
}

// Each column is [title, the content for a row, a class].
function table(id, columns, rows) {
  const line = (tag, content) =>
    element("tr", {}, ...columns.map((x) => element(tag, { className: x[2] ?? "" }, content(x))));
  return box("scroll", element("table", { id },
    element("thead", {}, line("th", ([title]) => title)),
    element("tbody", {}, ...rows.map((row) => line("td", ([, cell]) => cell(row)))),
  ));
}

function caseColumns(view) {
  return [
    ["Variant", ({ series }) => named(series.variant)],
    ["(B, Hq, Lq, Hkv, Lk, D)", ({ series }) => historyLink(view, series, named(series.shape))],
    ["dtype", ({ series }) => named(series.dtype)],
    ["Pass", ({ series }) => series.pass],
  ];
}
