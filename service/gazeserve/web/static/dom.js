// DOM helpers. Strings become text nodes and are never parsed as HTML.

/** @typedef {{x: number, y: number, width: number, height: number}} Rect In normalized screen coordinates. */

const DOWNLOAD_URL_LIFETIME_MS = 60_000;

/**
 * Return the element of index.html with this id.
 * @param {string} id
 * @returns {any}
 */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * Return the elements that match a CSS selector.
 * @param {string} selector
 * @returns {any[]}
 */
export function selectAll(selector) {
  return [...document.querySelectorAll(selector)];
}

/**
 * Create an HTML element.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} [properties]
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * Create an SVG element.
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 */
export function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  return element;
}

/**
 * Set an element's text unless it is unchanged, so that a screen reader does not announce it again.
 * @param {string} id
 * @param {string} text
 */
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Position an element within a parent that represents the screen.
 * @param {HTMLElement} element
 * @param {Rect} rect
 */
export function setRect(element, { x, y, width, height }) {
  element.style.left = `${100 * x}%`;
  element.style.top = `${100 * y}%`;
  element.style.width = `${100 * width}%`;
  element.style.height = `${100 * height}%`;
}

/**
 * Create the read-only, labeled box of a region.
 * @param {Rect & {name: string}} region
 */
export function createRegionBox(region) {
  const box = createElement("div", { className: "region" }, createElement("span", {}, region.name));
  setRect(box, region);
  return box;
}

/**
 * Save a file through the browser's downloads.
 * @param {string} filename
 * @param {Promise<Blob>} pendingContent
 */
export async function downloadFile(filename, pendingContent) {
  const href = URL.createObjectURL(await pendingContent);
  createElement("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
}
