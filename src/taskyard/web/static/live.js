// htmx fetches the page again and Idiomorph patches it in place. This says when not to, and runs the dialog.

const dialog = document.getElementById("dialog");
const stale = document.getElementById("stale");
let askedAt = 0;
let restUntil = 0;

function showStale(message) {
  stale.textContent = message;
  stale.hidden = !message;
}

document.addEventListener("htmx:confirm", (event) => {
  if (event.target.id !== "live") return;
  // An update would cost the server for nothing, or take away what is being copied.
  const isSelecting = !getSelection().isCollapsed && event.target.contains(getSelection().anchorNode);
  if (document.hidden || isSelecting || Date.now() < restUntil) event.preventDefault();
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
  showStale(`This page is not updating. ${page.getElementById("problem")?.textContent ?? ""}`);
});

// Output that has been scrolled back stays still, until it is scrolled to its end again.
Idiomorph.defaults.callbacks.beforeNodeMorphed = (node) => !(node.id === "output" && node.scrollTop < -8);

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
