// Light or dark: the system's choice until the button is used.

const KEY = "rumor-theme";

/** @param {HTMLElement} button @param {() => void} onChange */
export function startTheme(button, onChange) {
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const theme = () => localStorage.getItem(KEY) ?? (systemIsDark.matches ? "dark" : "light");
  const other = () => (theme() === "dark" ? "light" : "dark");
  function apply() {
    document.documentElement.dataset.theme = theme();
    button.textContent = `Use ${other()} theme`;
    onChange();
  }
  button.addEventListener("click", () => {
    localStorage.setItem(KEY, other());
    apply();
  });
  systemIsDark.addEventListener("change", apply);
  apply();
}
