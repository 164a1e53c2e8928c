// Selection of DOM elements by gaze.

import { DwellSelector } from "./dwell-selector.js";
import { requireInRange } from "./errors.js";
import { EventEmitter } from "./event-emitter.js";
import { SampleBuffer } from "./sample-buffer.js";
import { describeScreen, getScreenRect } from "./screen-geometry.js";

/** @import * as api from "../gazeserve.js" */
/** @import { Size } from "./geometry.js" */

const UNMEASURED_ERROR_DEG = 9; // typical without a calibration
const MIN_ERROR_DEG = 1; // a calibration's own estimate omits the drift that follows it
const GUESSING_ERROR_PER_DIAGONAL = 0.27; // the mean distance from a screen's center, for any usual aspect ratio
const ERROR_RATIOS_BY_QUALITY = { good: [0, 1 / 3], fair: [1 / 3, 0.6], poor: [0.6, 1] }; // of the error of guessing
const ASSUMED_DIAGONAL_MM = 480; // the service's, for a screen without a physical size

/**
 * @param {Element} element
 * @returns {api.ClientPoint}
 */
function getElementCenter(element) {
  const { x, y, width, height } = element.getBoundingClientRect();
  return { clientX: x + width / 2, clientY: y + height / 2 };
}

/**
 * Return the physical size of the session's screen, in millimeters. A restored calibration may be its only source.
 * @param {api.Session} session
 */
function getScreenSizeMm({ screen, calibration }) {
  const { width_mm, height_mm } = calibration?.layout ?? screen;
  const size = width_mm && height_mm ? { width_mm, height_mm } : describeScreen(ASSUMED_DIAGONAL_MM);
  return { width: Number(size.width_mm), height: Number(size.height_mm) };
}

/**
 * Return a calibration's mean error in millimeters, or null if it is unknown. Its `quality` bounds the estimate:
 * `error_mm` is null after a fit on one target, and too small after a fit on a few that are close together.
 * @param {api.Calibration} calibration
 * @param {Size} screenSize In millimeters.
 */
function estimateErrorMm({ error_mm, quality }, { width, height }) {
  if (!quality) return error_mm;
  const guessingErrorMm = GUESSING_ERROR_PER_DIAGONAL * Math.hypot(width, height);
  const [minRatio, maxRatio] = ERROR_RATIOS_BY_QUALITY[quality];
  return Math.max(error_mm ?? maxRatio * guessingErrorMm, minRatio * guessingErrorMm);
}

/**
 * Return the bounding rectangle of the part of `element` in the viewport, or null if a pointer could not activate it.
 * @param {Element} element
 */
function getInteractiveRect(element) {
  const isVisible = element.checkVisibility({ visibilityProperty: true, opacityProperty: true });
  if (!isVisible || element.matches(':disabled, [aria-disabled="true"]')) return null;
  const rect = element.getBoundingClientRect();
  const left = Math.max(rect.left, 0);
  const top = Math.max(rect.top, 0);
  const right = Math.min(rect.right, innerWidth);
  const bottom = Math.min(rect.bottom, innerHeight);
  if (right <= left || bottom <= top) return null;
  // Excludes an element that is covered, inert, or scrolled out of its container.
  const root = /** @type {Document | ShadowRoot} */ (element.getRootNode());
  const isTopmost = element.contains(root.elementFromPoint((left + right) / 2, (top + bottom) / 2));
  return isTopmost ? { left, top, right, bottom } : null;
}

/** @implements {api.GazeTargets} */
export class GazeTargets {
  #tracker;
  #elements;
  #errorMm;
  /** @type {DwellSelector<Element>} */
  #selector;
  #sampleBuffer = new SampleBuffer();
  #events = new EventEmitter();
  #removeListeners;
  /** @type {number | null} */
  #visitor = null;

  /**
   * @param {api.Tracker} tracker
   * @param {string | Iterable<Element>} elements
   * @param {api.GazeTargetsOptions} [options]
   */
  constructor(tracker, elements, { errorMm, ...selectorOptions } = {}) {
    this.#tracker = tracker;
    const isIterator = typeof Object(elements).next === "function"; // which can be read only once
    this.#elements = typeof elements !== "string" && isIterator ? [...elements] : elements;
    this.#errorMm = errorMm === undefined ? null : requireInRange("errorMm", errorMm, 0, Infinity);
    this.#selector = new DwellSelector(selectorOptions);
    this.#getElements(); // throws here, not at each frame, if `elements` is invalid
    const cancelDwell = () => this.#emitEvents(this.#selector.cancelDwell());
    this.#removeListeners = [
      tracker.on("gaze", (gaze) => this.#handleGaze(gaze)),
      tracker.on("state", cancelDwell),
      tracker.on("camera", cancelDwell),
    ];
  }

  /** @type {api.GazeTargets["on"]} */
  on(type, listener) {
    return this.#events.on(type, listener);
  }

  stop() {
    for (const removeListener of this.#removeListeners) removeListener();
    this.#emitEvents(this.#selector.reset());
  }

  #getElements() {
    return [...(typeof this.#elements === "string" ? document.querySelectorAll(this.#elements) : this.#elements)];
  }

  /** @param {api.Gaze} gaze */
  #handleGaze(gaze) {
    const { session, cameraState } = this.#tracker;
    if (!session) return;
    if (gaze.visitor !== null && gaze.visitor !== this.#visitor) {
      this.#visitor = gaze.visitor;
      this.#emitEvents(this.#selector.reset());
    }
    this.#sampleBuffer.addGaze(gaze, this.#tracker);
    const screenSize = getScreenSizeMm(session);
    // A frozen frame repeats one point, and during `look` the viewer fixates a calibration target.
    const point = cameraState === "ok" && !gaze.target ? gaze.smoothed : null;
    const events = this.#selector.update({
      timeMs: gaze.capture_ms,
      point: point && { x: point.x * screenSize.width, y: point.y * screenSize.height },
      meanError: point ? this.#getErrorMm(gaze, session, screenSize) : 1,
      screenSize,
      targets: this.#measureTargets(screenSize),
    });
    this.#emitEvents(events, gaze.capture_ms);
  }

  /**
   * @param {api.Gaze} gaze A result with a gaze point.
   * @param {api.Session} session
   * @param {Size} screenSize In millimeters.
   */
  #getErrorMm({ calibrated, faces }, { calibration }, screenSize) {
    const toMm = (/** @type {number} */ angleDeg) => faces[0].head.distance_mm * Math.tan((angleDeg * Math.PI) / 180);
    const measuredMm = calibrated && calibration ? estimateErrorMm(calibration, screenSize) : null;
    return this.#errorMm ?? Math.max(measuredMm ?? toMm(UNMEASURED_ERROR_DEG), toMm(MIN_ERROR_DEG));
  }

  /**
   * Return the rectangles of the interactive elements, in millimeters from the screen's top left corner.
   * @param {Size} screenSize In millimeters.
   */
  #measureTargets(screenSize) {
    const screenRect = getScreenRect();
    const scaleX = screenSize.width / screenRect.width;
    const scaleY = screenSize.height / screenRect.height;
    return this.#getElements().flatMap((element) => {
      const rect = getInteractiveRect(element);
      if (!rect) return [];
      const x = (rect.left - screenRect.x) * scaleX;
      const y = (rect.top - screenRect.y) * scaleY;
      return { id: element, x, y, width: (rect.right - rect.left) * scaleX, height: (rect.bottom - rect.top) * scaleY };
    });
  }

  /**
   * @param {api.SelectorEvent<Element>[]} events
   * @param {number} [captureMs]
   */
  #emitEvents(events, captureMs = Infinity) {
    // All are built first, because a listener may change the layout.
    const targetEvents = events.map(({ type, id: element, progress }) => {
      const isSelection = type === "select";
      const fixation = isSelection ? this.#sampleBuffer.labelFixation(getElementCenter(element), captureMs) : null;
      return { type, element, progress, fixation };
    });
    for (const event of targetEvents) this.#events.emit(event.type, event);
  }
}
