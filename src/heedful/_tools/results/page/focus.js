// The page is drawn anew at each change, so the keyboard's focus and the scroll are placed by hand.

let onArrival; // what to do once the view that was asked for is drawn

// `source` gets the focus back when the user returns.
function follow(source, hash, arrive) {
  if (hash === location.hash) return arrive();
  history.replaceState({ source: source.id }, "");
  onArrival = arrive;
  location.hash = hash;
}

// The tabs come to the top, unless the first chart or the figures are wholly in sight.
function reveal(focused) {
  byId(focused).focus({ preventScroll: true });
  const first = document.querySelector(".plot") ?? byId("content").firstChild;
  const { top, bottom } = first.getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) byId("tabs").scrollIntoView();
}

function focusInSight(node, block) {
  node.focus({ preventScroll: true });
  node.scrollIntoView({ block });
}

function placeFocus(focused) {
  const source = byId(history.state?.source);
  history.replaceState(null, "");
  if (onArrival) onArrival();
  else if (source) focusInSight(source, "center");
  else if (focused) (byId(focused) ?? byId("content")).focus({ preventScroll: true });
  onArrival = undefined;
}
