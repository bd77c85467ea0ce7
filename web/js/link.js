// What is shown lives in the address, after the #, so that every view can be shared.

function current() {
  const [path, query] = location.hash.slice(1).split("?");
  return { path: path || "/", parameters: new URLSearchParams(query) };
}

export const currentPath = () => current().path;

/** @param {string} name */
export const parameter = (name) => current().parameters.get(name);

/** @param {string} name @returns {number | null} */
export function wholeParameter(name) {
  const text = parameter(name) ?? "";
  return /^\d{1,9}$/.test(text) ? Number(text) : null;
}

/** @param {string} name */
export const linkToJob = (name) => `#/jobs/${encodeURIComponent(name)}`;

/** @param {Record<string, string | number | null>} changes null removes a parameter. */
export function linkWith(changes) {
  const { path, parameters } = current();
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) parameters.delete(name);
    else parameters.set(name, String(value));
  }
  const query = parameters.toString();
  return `#${path}${query && "?"}${query}`;
}

/** Changes the view without adding to the browser's history. @type {(changes: object) => void} */
export const adjust = (changes) => location.replace(linkWith(changes));
