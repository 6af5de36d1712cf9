// Pieces of the page. Strings become text nodes, so no name is ever read as HTML.

const ROWS_PER_PAGE = 50;
const NO_MATCH = "No measurement matches these filters.";

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const byId = (id) => document.getElementById(id);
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

function badge(status, isBad = isBroken({ status })) {
  return element("span", { className: isBad ? "badge broken" : "badge" }, status);
}

function resultCell({ latency, status, reason }, isBad) {
  return status ? box("", badge(status, isBad), reason ? note(reason) : "") : formatNumber(latency);
}

// Leads to another view, brings that into sight, and gives the focus to the element `focused`.
function link(view, changes, text, focused = "content") {
  const node = element("a", { href: hashWith(view, { ...AFRESH, ...changes }) }, text);
  node.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    follow(node, node.hash, () => reveal(focused));
  };
  return node;
}

function historyLink(view, series) {
  const node = link(view, { tab: "history", case: series.case }, named(series.shape));
  return Object.assign(node, { className: "case", title: "Show this case's history" });
}

function comparisonLink(view, left, right) {
  const node = link(view, { tab: "speedup", left: left.file, right: right.file }, right.name);
  return Object.assign(node, { title: `Compare ${right.label} with ${left.label}` });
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

// The page's items, and the pagers for above and below them. Both lead to the upper one.
function paginate(view, items, size) {
  const last = Math.ceil(items.length / size);
  const page = Math.min(view.page, last);
  const start = (page - 1) * size;
  const shown = items.slice(start, start + size);
  const button = (name, place, label, to) => {
    const isOff = to < 1 || to > last; // a disabled button would lose the focus
    const arrive = () => focusInSight(byId(name), place ? "start" : "nearest");
    const onclick = ({ target }) => isOff || follow(target, hashWith(view, { page: to }), arrive);
    return element("button", { id: name + place, ariaDisabled: `${isOff}`, onclick }, label);
  };
  const pager = (place) => box("pager",
    element("span", {}, `${start + 1}–${start + shown.length} of ${items.length}`),
    button("previous", place, "Previous", page - 1),
    button("next", place, "Next", page + 1),
  );
  return [shown, ...["", "-below"].map((place) => (last > 1 ? pager(place) : ""))];
}

// Each column is [title, the content for a row, a class]. On a phone, each cell shows its title.
function table(id, columns, rows) {
  const titles = columns.map(([title, , className = ""]) =>
    element("th", { className, scope: "col" }, title),
  );
  const line = (row) => element("tr", { onclick: followRow }, ...columns.map((column) => {
    const [title, content, className = ""] = column;
    const cell = element("td", { className }, content(row));
    cell.dataset.title = title;
    return cell;
  }));
  const node = element("table", { id },
    element("thead", {}, element("tr", {}, ...titles)),
    element("tbody", {}, ...rows.map(line)),
  );
  node.querySelectorAll("a").forEach((x, number) => (x.id = `${id}-${number}`));
  return box("scroll", node);
}

function followRow({ target, currentTarget }) {
  if (!target.closest("a") && getSelection().isCollapsed) {
    currentTarget.querySelector("a.case")?.click();
  }
}

function caseColumns(view) {
  return [
    ["Variant", ({ series }) => named(series.variant), "name"],
    ["(B, Hq, Lq, Hkv, Lk, D)", ({ series }) => historyLink(view, series), "name"],
    ["dtype", ({ series }) => named(series.dtype), "name"],
    ["Pass", ({ series }) => series.pass, "name"],
  ];
}
