// Conversion between normalized screen coordinates and the page's CSS pixels.
// "Screen units" are the units of `screen.width`: CSS pixels at 100% zoom, except in Firefox.

import { computeDistance } from "./geometry.js";

/** @import * as api from "../gazeserve.js" */
/** @import { Size, Vector } from "./geometry.js" */

const ZOOM_LEVELS = [5, 4, 3, 2.5, 2, 1.75, 1.5, 1.25, 1.1, 1, 0.9, 0.8, 0.75, 2 / 3, 0.5, 1 / 3, 0.25];
const ZOOM_TOLERANCE = 0.01;
const DENSITY_STEP = 0.25; // operating systems scale displays by multiples of 25%
const MAX_WINDOW_BORDERS_PX = 20;
const ROUNDING_TOLERANCE_PX = 2;
const MIN_POINTER_DISTANCE_PX = 200; // over a shorter distance, rounding dominates the zoom estimate

/** @typedef {{inWindow: Vector, inViewport: Vector}} PointerSample One position, in screen units and CSS pixels. */

/**
 * Chromium and Safari expose neither the zoom nor the viewport's offset in its window. Both follow from pointer events.
 * @type {{windowKey: string, first: PointerSample, latest: PointerSample, zoom?: number} | null}
 */
let pointerHistory = null;

/** Return a key that changes when the window is resized or zoomed, which invalidates `pointerHistory`. */
function getWindowKey() {
  return [innerWidth, innerHeight, outerWidth, outerHeight, devicePixelRatio].join();
}

function getVisualViewport() {
  return /** @type {VisualViewport} */ (visualViewport); // null only in a detached document
}

/** @param {PointerEvent} event */
function recordPointerEvent(event) {
  if (!event.isTrusted || document.pointerLockElement) return;
  const { offsetLeft, offsetTop, scale } = getVisualViewport();
  const sample = {
    inWindow: { x: event.screenX - screenX, y: event.screenY - screenY },
    inViewport: { x: (event.clientX - offsetLeft) * scale, y: (event.clientY - offsetTop) * scale },
  };
  const windowKey = getWindowKey();
  if (pointerHistory?.windowKey !== windowKey) pointerHistory = { windowKey, first: sample, latest: sample };
  pointerHistory.latest = sample;

  const windowDistance = computeDistance(pointerHistory.first.inWindow, sample.inWindow);
  if (windowDistance <= MIN_POINTER_DISTANCE_PX) return;
  const zoom = windowDistance / computeDistance(pointerHistory.first.inViewport, sample.inViewport);
  pointerHistory.zoom = ZOOM_LEVELS.find((level) => Math.abs(level / zoom - 1) < ZOOM_TOLERANCE) ?? zoom;
}
globalThis.addEventListener?.("pointermove", recordPointerEvent, true);
globalThis.addEventListener?.("pointerdown", recordPointerEvent, true);

/**
 * Estimate the zoom without pointer events: the level at which the viewport spans the window, or else the largest
 * level that fits and implies a standard display density.
 * @param {Size} viewport In CSS pixels.
 */
function estimateZoom({ width, height }) {
  const levels = ZOOM_LEVELS.filter(
    (level) => (width - 1) * level <= outerWidth && (height - 1) * level <= outerHeight,
  );
  if (outerWidth - width * levels[0] <= MAX_WINDOW_BORDERS_PX) return levels[0];
  return levels.find((level) => (devicePixelRatio / level + ZOOM_TOLERANCE) % DENSITY_STEP < 2 * ZOOM_TOLERANCE) ?? 1;
}

/**
 * Return the viewport's offset in its window, in screen units. Without a pointer `sample`, it is an estimate.
 * @param {Size} viewport In CSS pixels.
 * @param {number} zoom
 * @param {PointerSample} [sample]
 */
function computeViewportInset({ width, height }, zoom, sample) {
  if (sample) {
    const { inWindow, inViewport } = sample;
    return { x: inWindow.x - inViewport.x * zoom, y: inWindow.y - inViewport.y * zoom };
  }
  // Excess width beyond the borders is a side panel, which is assumed to be on the right.
  const excessWidth = outerWidth - width * zoom;
  const border = excessWidth > ROUNDING_TOLERANCE_PX && excessWidth <= MAX_WINDOW_BORDERS_PX ? excessWidth / 2 : 0;
  return { x: border, y: Math.max(0, outerHeight - height * zoom - border) };
}

/**
 * Return the monitor's origin on the virtual desktop, along one axis.
 * @param {number | undefined} availableOrigin `screen.availLeft` or `screen.availTop`.
 * @param {number} taskBarSize An `availableOrigin` up to this size is a task bar on the primary monitor.
 */
function estimateMonitorOrigin(availableOrigin = 0, taskBarSize) {
  return availableOrigin >= 0 && availableOrigin <= taskBarSize ? 0 : availableOrigin;
}

/**
 * Return the zoom, and the position of the viewport's top left corner on its screen, in screen units.
 * @param {Size} screenSize
 */
function locateViewport(screenSize) {
  const nonstandard = /** @type {any} */ (window); // has properties that lib.dom.d.ts omits
  const isFirefox = "mozInnerScreenX" in nonstandard; // exposes the position, and its screen units are CSS pixels
  const scale = Math.min(1, getVisualViewport().scale);
  const viewport = { width: innerWidth * scale, height: innerHeight * scale };
  const history = pointerHistory?.windowKey === getWindowKey() ? pointerHistory : null;
  const zoom = isFirefox ? 1 : (history?.zoom ?? estimateZoom(viewport));

  const uncovered = Math.hypot(screenSize.width - viewport.width * zoom, screenSize.height - viewport.height * zoom);
  const isFullScreen = uncovered <= ROUNDING_TOLERANCE_PX * zoom;
  if (isFullScreen) return { zoom, left: 0, top: 0 };
  const { left, top, availLeft, availTop } = nonstandard.screen;
  if (isFirefox) return { zoom, left: nonstandard.mozInnerScreenX - left, top: nonstandard.mozInnerScreenY - top };

  const inset = computeViewportInset(viewport, zoom, history?.latest);
  return {
    zoom,
    left: screenX + inset.x - estimateMonitorOrigin(availLeft, screenSize.width - screen.availWidth),
    top: screenY + inset.y - estimateMonitorOrigin(availTop, screenSize.height - screen.availHeight),
  };
}

/** Return the screen's size in its current orientation, in screen units. iOS always reports portrait. */
function getScreenSize() {
  const { width, height } = screen;
  const isRotated = width < height && outerWidth > width && navigator.maxTouchPoints > 0;
  return isRotated ? { width: height, height: width } : { width, height };
}

/** Return the screen's bounding rectangle in client coordinates (the CSS pixels of `clientX`), and the zoom. */
export function getScreenRect() {
  const size = getScreenSize();
  const { zoom, left, top } = locateViewport(size);
  const { offsetLeft, offsetTop, scale } = getVisualViewport();
  const unitsPerPixel = zoom * scale;
  return {
    x: offsetLeft - left / unitsPerPixel,
    y: offsetTop - top / unitsPerPixel,
    width: size.width / unitsPerPixel,
    height: size.height / unitsPerPixel,
    zoom,
  };
}

/** @type {typeof api.toPage} */
export function toPage({ x, y }) {
  const rect = getScreenRect();
  const clientX = rect.x + x * rect.width;
  const clientY = rect.y + y * rect.height;
  return { clientX, clientY, pageX: clientX + scrollX, pageY: clientY + scrollY };
}

/** @type {typeof api.toScreen} */
export function toScreen({ clientX, clientY }) {
  const rect = getScreenRect();
  return { x: (clientX - rect.x) / rect.width, y: (clientY - rect.y) / rect.height };
}

/** @type {typeof api.describeScreen} */
export function describeScreen(diagonalMm) {
  const density = devicePixelRatio / getScreenRect().zoom;
  const { width, height } = getScreenSize();
  const width_px = Math.round(width * density);
  const height_px = Math.round(height * density);
  if (!diagonalMm) return { width_px, height_px };
  const mmPerPx = diagonalMm / Math.hypot(width_px, height_px);
  return { width_px, height_px, width_mm: Math.round(width_px * mmPerPx), height_mm: Math.round(height_px * mmPerPx) };
}
