// Shows the page that the address names, keeps it fresh, and says when that fails.
import { ApiError, forgetToken, hasToken } from "./api.js";
import { html } from "./dom.js";
import { clock } from "./format.js";
import { currentPath } from "./link.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { newJobPage } from "./pages/new-job.js";
import { signInPage } from "./pages/sign-in.js";
import { startPolling } from "./poll.js";
import { startTheme } from "./theme.js";
import { emptyState } from "./widgets.js";

/** @typedef {import("./types.js").Page} Page */

const main = document.querySelector("main");
const connection = document.getElementById("connection");
const signOut = document.getElementById("sign-out");

/** @type {{page: Page, path: string, polling?: ReturnType<startPolling>, heard?: number}} */
let shown;

/** @param {string} message @returns {Page} */
const notFoundPage = (message) => ({
  title: "Not found",
  element: emptyState("Not found", message, " ", html("a", { href: "#/" }, "See all jobs")),
});

/** @param {string} path @returns {Page} */
function pageAt(path) {
  const name = path.match(/^\/jobs\/([a-z0-9-]+)$/)?.[1];
  if (name) return jobPage(name, () => shown.polling.now());
  if (path === "/new") return newJobPage();
  return path === "/" ? jobsPage() : notFoundPage("There is no such page.");
}

/** @param {string} trouble */
function showConnection(trouble) {
  connection.hidden = !trouble;
  if (connection.textContent !== trouble) connection.textContent = trouble;
  main.classList.toggle("stale", Boolean(trouble));
}

/** @param {ApiError} error */
function showFailure(error) {
  if (error.code === "unauthenticated" || (error.code === "permission_denied" && hasToken())) {
    const refusal = hasToken() ? `That token was refused: ${error.message}` : "";
    forgetToken();
    open(signInPage(refusal, openAddress));
  } else if (error.code === "not_found") {
    open(notFoundPage(`${error.message}.`));
  } else {
    const age = shown.heard ? ` This is how things stood at ${clock(shown.heard)}.` : "";
    showConnection(`Disconnected. ${error.message}${age} Trying again…`);
  }
}

/** @param {typeof shown} own */
async function refresh(own) {
  try {
    await own.page.refresh();
    own.heard = Date.now() / 1000;
    if (own === shown) showConnection("");
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (own === shown) showFailure(error);
  }
}

/** @param {Page} page */
function open(page) {
  shown?.polling?.stop();
  shown?.page.close?.();
  const own = (shown = { page, path: currentPath() });
  document.title = `${page.title} · Rumor`;
  signOut.hidden = !hasToken();
  showConnection("");
  main.replaceChildren(page.element);
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
  if (page.refresh) own.polling = startPolling(() => refresh(own));
}

const openAddress = () => open(pageAt(currentPath()));

addEventListener("hashchange", () => {
  if (shown.path === currentPath() && shown.page.show) shown.page.show();
  else openAddress();
});
document.addEventListener("visibilitychange", () => shown.polling?.now());
signOut.addEventListener("click", () => {
  forgetToken();
  openAddress();
});
startTheme(document.getElementById("theme"), () => shown?.page.show?.());
openAddress();
