// Keeps the page current by fetching it again, so that the server alone renders anything.

const INTERVAL = 2000;
const PATIENCE = 30000;
const REST = 10; // a slow page rests this many times as long as it took, to spare the database

const live = document.getElementById("live");
const stale = document.getElementById("stale");
const button = document.getElementById("pause");
let paused = false;
let shown = null;
let readAt = new Date();

function warn(cause) {
  stale.textContent = `${cause}. This is how it was at ${readAt.toLocaleTimeString()}.`;
  stale.hidden = false;
}

function replace(fresh) {
  const focused = live.contains(document.activeElement) ? document.activeElement : null;
  const twins = () =>
    [...live.querySelectorAll("a")].filter((link) => link.href === focused.href);
  const nth = focused ? twins().indexOf(focused) : -1;
  const scrolled = [...live.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  live.replaceChildren(...fresh.childNodes);
  live.querySelectorAll(".scroll").forEach((box, i) => {
    if (scrolled[i]) box.scrollLeft = scrolled[i];
  });
  if (nth >= 0) (twins()[nth] ?? twins()[0])?.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
  const text = await response.text();
  const page = new DOMParser().parseFromString(text, "text/html");
  if ("failed" in live.dataset) {
    if (response.ok) location.reload();
  } else if (!response.ok) {
    warn(page.querySelector("h1")?.textContent ?? `Error ${response.status}`);
  } else if (!paused && getSelection().isCollapsed) {
    if (text !== shown) replace(page.getElementById("live"));
    [shown, readAt, stale.hidden] = [text, new Date(), true];
  }
}

async function tick() {
  const start = performance.now();
  if (!paused && !document.hidden) {
    await refresh().catch(() => warn("The dashboard's server does not answer"));
  }
  const rest = Math.min(REST * (performance.now() - start), PATIENCE);
  setTimeout(tick, Math.max(INTERVAL, rest));
}

button.hidden = false;
button.title = "Pause or resume updates";
button.addEventListener("click", () => {
  paused = !paused;
  button.textContent = paused ? "Paused" : "Live";
  button.classList.toggle("paused", paused);
});
setTimeout(tick, INTERVAL);
