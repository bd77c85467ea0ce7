// Calls the coordinator that served this page, with the token of this browser tab.

const TOKEN_KEY = "rumor-token";
const DEADLINE_MS = 30_000;

export class ApiError extends Error {
  /** @param {string} code The API's code, or "unreachable". @param {string} message */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;
/** @param {string} token */
export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);

/** @param {string} name */
export const jobPath = (name) => `jobs/${encodeURIComponent(name)}`;

/**
 * @param {string} method
 * @param {string} path Below /v1/. It stays relative, so a proxy may add a prefix.
 * @param {object} [body]
 * @param {"json" | "blob"} [kind] How a success is read.
 * @returns {Promise<any>}
 */
export async function call(method, path, body, kind = "json") {
  const headers = hasToken()
    ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` }
    : {};
  const signal = AbortSignal.timeout(DEADLINE_MS);
  let response, answer;
  try {
    response = await fetch(`v1/${path}`, { method, headers, signal, body: JSON.stringify(body) });
    answer = await response[response.ok ? kind : "json"]();
  } catch {
    throw new ApiError("unreachable", "The coordinator does not answer.");
  }
  if (!response.ok) throw new ApiError(answer.code, answer.message ?? response.statusText);
  return answer;
}

/** @param {string} path @param {Record<string, any>} [query] */
export const get = (path, query) =>
  call("GET", query ? `${path}?${new URLSearchParams(query)}` : path);

/** @param {string} path @returns {Promise<Blob>} */
export const getFile = (path) => call("GET", path, undefined, "blob");
