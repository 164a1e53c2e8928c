// Calibration from clicks, taps and confirmed selections.

import { discardSamples, isRejectedFit } from "./calibration.js";
import { requireInRange } from "./errors.js";
import { EventEmitter } from "./event-emitter.js";
import { SampleBuffer } from "./sample-buffer.js";

/** @import * as api from "../gazeserve.js" */

const DEFAULT_REFIT_INTERVAL = 3;

/** @implements {api.ImplicitCalibrator} */
export class ImplicitCalibrator {
  #tracker;
  #refitInterval;
  #events = new EventEmitter();
  #removeListeners;
  #sampleBuffer = new SampleBuffer();
  /** @type {api.LabeledFixation | null} */
  #pressFixation = null;
  /** @type {number | null} */
  #visitor = null;
  #unfittedCount = 0;
  #uploadQueue = Promise.resolve();

  /**
   * @param {api.Tracker} tracker
   * @param {api.ImplicitCalibratorOptions} [options]
   */
  constructor(tracker, { root = document, refitInterval = DEFAULT_REFIT_INTERVAL } = {}) {
    this.#tracker = tracker;
    this.#refitInterval = requireInRange("refitInterval", refitInterval, 0, Infinity);
    const controller = new AbortController();
    const listenerOptions = { capture: true, signal: controller.signal };
    root?.addEventListener("pointerdown", (event) => this.#handlePress(event), listenerOptions);
    root?.addEventListener("click", (event) => this.#handleClick(event), listenerOptions);
    this.#removeListeners = [
      () => controller.abort(),
      tracker.requireWholeFrames(),
      tracker.on("gaze", (gaze) => this.#handleGaze(gaze)),
      tracker.on("visitor_left", ({ visitor }) => visitor === this.#visitor && this.#setVisitor(null)),
    ];
  }

  /** @type {api.ImplicitCalibrator["on"]} */
  on(type, listener) {
    return this.#events.on(type, listener);
  }

  /** @type {api.ImplicitCalibrator["confirm"]} */
  async confirm({ type, fixation }) {
    if (!fixation) throw new TypeError(`selection must be a "select" event of GazeTargets, got type=${type}`);
    await this.#enqueueFixation(fixation);
  }

  stop() {
    for (const removeListener of this.#removeListeners) removeListener();
    this.#setVisitor(null);
  }

  /** @param {number | null} visitor */
  #setVisitor(visitor) {
    this.#visitor = visitor;
    this.#sampleBuffer = new SampleBuffer();
    this.#unfittedCount = 0;
  }

  /** @param {api.Gaze} gaze */
  #handleGaze(gaze) {
    if (gaze.visitor !== null && gaze.visitor !== this.#visitor) this.#setVisitor(gaze.visitor);
    this.#sampleBuffer.addGaze(gaze, this.#tracker);
  }

  /** @param {Event} event */
  #handlePress(event) {
    const pressMs = performance.timeOrigin + event.timeStamp;
    this.#pressFixation = this.#sampleBuffer.labelFixation(/** @type {PointerEvent} */ (event), pressMs);
  }

  /**
   * A press counts only if it becomes a click: scrolling does not, and a keyboard's click has `detail` 0.
   * @param {Event} event
   */
  #handleClick(event) {
    const fixation = this.#pressFixation;
    this.#pressFixation = null;
    const isPointerClick = event.isTrusted && /** @type {MouseEvent} */ (event).detail > 0;
    if (fixation && isPointerClick) this.#enqueueFixation(fixation);
  }

  /** @param {api.LabeledFixation} fixation */
  #enqueueFixation(fixation) {
    this.#uploadQueue = this.#uploadQueue
      .then(() => this.#uploadFixation(fixation))
      .catch((error) => this.#events.emit("error", error));
    return this.#uploadQueue;
  }

  /** @param {api.LabeledFixation} fixation */
  async #uploadFixation({ target: { x, y }, gazes }) {
    const isOnScreen = x >= 0 && x <= 1 && y >= 0 && y <= 1;
    const wholeFrameGazes = gazes.filter(({ crop }) => !crop); // a crop lacks the face's position in the frame
    if (wholeFrameGazes.length === 0 || !isOnScreen) return;
    for (const { jpeg, visitor } of wholeFrameGazes) {
      if (visitor !== this.#visitor) return; // these frames must not calibrate the next viewer
      await this.#tracker.call("POST", `/calibration/samples?x=${x}&y=${y}`, jpeg);
    }
    this.#unfittedCount++;
    if (this.#unfittedCount < this.#refitInterval) return;
    this.#unfittedCount = 0;
    try {
      this.#events.emit("calibrated", await this.#tracker.call("POST", "/calibration"));
    } catch (error) {
      if (isRejectedFit(error)) await discardSamples(this.#tracker);
      throw error;
    }
  }
}
