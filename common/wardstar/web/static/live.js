// Keeps the element with `data-live` fresh. When that attribute's value changes, the whole page is loaded again.
const live = document.querySelector("[data-live]");
let shown = live?.innerHTML;

async function refresh() {
  const response = await fetch(live.dataset.source);
  if (!response.ok) return;
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("[data-live]");
  if (fresh?.dataset.live !== live.dataset.live) return location.replace(live.dataset.source);
  if (fresh.innerHTML === shown) return;
  const stops = () => [...live.querySelectorAll("a, [tabindex]")];
  const identity = (stop) => stop.href ?? stop.ariaLabel;
  const focused = stops().find((stop) => stop === document.activeElement);
  shown = fresh.innerHTML;
  live.replaceChildren(...fresh.childNodes);
  if (focused) stops().find((stop) => identity(stop) === identity(focused))?.focus({ preventScroll: true });
}

async function follow() {
  // A server that is restarting answers on a later turn.
  if (!document.hidden) await refresh().catch(() => {});
  setTimeout(follow, 1500);
}

if (live) setTimeout(follow, 1000);
