// Builds and updates elements. Strings only ever become text nodes or attribute values.

/** @typedef {Node | string | number | false | null | undefined | Child[]} Child */
/** @typedef {Record<string, any>} Attributes */

/** @param {Child[]} children */
function nodesOf(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") {
      // The content security policy allows this, but not a style attribute.
      Object.entries(value).forEach(([key, text]) => element.style.setProperty(key, text));
    } else if (typeof value === "function") {
      element.addEventListener(name.slice("on".length), value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  nodesOf(children).forEach((node) => element.appendChild(node));
  return element;
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => any} */
export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => any} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function patchElement(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  patchChildren(old, [...fresh.childNodes]);
}

function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  present.slice(wanted.length).forEach((old) => old.remove());
  wanted.forEach((fresh, i) => {
    const old = present[i];
    if (!old) parent.appendChild(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old instanceof Element && old.nodeName === fresh.nodeName) patchElement(old, fresh);
    else old.replaceWith(fresh);
  });
}

/**
 * Makes `parent` hold `children`, changing only what differs, so that focus, selected text and
 * scrolling survive each refresh. Listeners are not carried over: put them on `parent`.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function render(parent, ...children) {
  patchChildren(parent, nodesOf(children));
}
