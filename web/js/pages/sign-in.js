// Asks for the admin token.
import { keepToken } from "../api.js";
import { html } from "../dom.js";
import { note } from "../widgets.js";

/**
 * @param {string} refusal Why the last token did not do.
 * @param {() => void} onToken
 * @returns {import("../types.js").Page}
 */
export function signInPage(refusal, onToken) {
  const token = html("input", {
    id: "token",
    type: "password",
    autocomplete: "current-password",
    required: true,
    autofocus: true,
  });
  const problem = html("p", { class: "problem", role: "alert" }, refusal);
  function onsubmit(event) {
    event.preventDefault();
    const text = token.value.trim();
    if (!/^[ -~]+$/.test(text)) {
      problem.textContent = "A token has only ASCII letters, digits and punctuation.";
      return;
    }
    keepToken(text);
    onToken();
  }
  const element = html(
    "form",
    { class: "card sign-in", onsubmit },
    html("h1", {}, "Sign in"),
    note(
      "This coordinator needs its admin token, from --token-file or $RUMOR_TOKEN. ",
      "It is kept until you close this tab.",
    ),
    html("div", { class: "field" }, html("label", { for: "token" }, "Admin token"), token, problem),
    html("button", { class: "primary" }, "Sign in"),
  );
  return { title: "Sign in", element };
}
