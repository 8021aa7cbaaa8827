// htmx fetches the page again and Idiomorph patches it in place. This says when not to, shows that it has paused, and
// runs the dialog.

const dialog = document.getElementById("dialog");
const stale = document.getElementById("stale");
const paused = document.getElementById("paused");
const notices = document.getElementById("notices");
const stateOfNotices = document.getElementById("live")?.dataset.state;
const NOTICE_MILLISECONDS = 12000;
let askedAt = 0;
let restUntil = 0;

function showStale(message) {
  stale.textContent = message;
  stale.hidden = !message;
}

function isSelecting() {
  const selection = getSelection();
  const live = document.getElementById("live");
  return !selection.isCollapsed && live !== null && selection.getRangeAt(0).intersectsNode(live);
}

function isScrolledBack(node) {
  return node?.id === "output" && node.scrollTop < -8;
}

function showPaused() {
  let message = "";
  if (isSelecting()) message = "Updates are paused while text is selected.";
  else if (isScrolledBack(document.getElementById("output"))) message = "The output is paused while it is scrolled back.";
  paused.firstElementChild.textContent = message;
  paused.hidden = !message;
}

document.addEventListener("selectionchange", showPaused);
document.addEventListener("scroll", showPaused, true);
paused.querySelector("button").addEventListener("click", () => {
  getSelection().removeAllRanges();
  document.getElementById("output")?.scrollTo(0, 0);
});

setTimeout(() => notices.replaceChildren(), NOTICE_MILLISECONDS);
document.addEventListener("htmx:afterSettle", () => {
  if (document.getElementById("live")?.dataset.state !== stateOfNotices) notices.replaceChildren();
  showPaused();
});

document.addEventListener("htmx:confirm", (event) => {
  if (event.target.id !== "live") return;
  // An update would cost the server for nothing, or take away what is being copied.
  if (document.hidden || isSelecting() || Date.now() < restUntil) event.preventDefault();
});

document.addEventListener("htmx:configRequest", ({ detail }) => {
  for (const [name, value] of [...detail.formData]) if (value === "") detail.formData.delete(name);
  askedAt = Date.now();
});

document.addEventListener("htmx:afterRequest", ({ detail }) => {
  // A page that is slow to make is asked for less often.
  restUntil = Date.now() + Math.min(5 * (Date.now() - askedAt), 20000);
  if (detail.successful) showStale("");
});

document.addEventListener("htmx:sendError", () => showStale("This page is not updating: its server does not answer."));
document.addEventListener("htmx:timeout", () => showStale("This page is not updating: its server is slow to answer."));
document.addEventListener("htmx:responseError", ({ detail }) => {
  if (detail.xhr.status === 401) return location.reload();
  const page = new DOMParser().parseFromString(detail.xhr.responseText, "text/html");
  const problem = page.getElementById("problem")?.textContent ?? "";
  if (detail.target === dialog) {
    dialog.replaceChildren(page.querySelector(".question") ?? problem);
    dialog.showModal();
  } else showStale(`This page is not updating. ${problem}`);
});

// Output that has been scrolled back stays still, until it is scrolled to its end again.
Idiomorph.defaults.callbacks.beforeNodeMorphed = (node) => !isScrolledBack(node);
// A list that was unfolded stays so.
Idiomorph.defaults.callbacks.beforeAttributeUpdated = (name, node) => !(name === "open" && node.localName === "details");

dialog.addEventListener("htmx:afterSwap", () => dialog.showModal());
dialog.addEventListener("click", (event) => {
  if (event.target === dialog || event.target.closest("[data-close]")) {
    event.preventDefault();
    dialog.close();
  }
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});
