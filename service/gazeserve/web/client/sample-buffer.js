// Labels recent gaze results, as calibration samples.

import { toScreen } from "./screen-geometry.js";

/** @import * as api from "../gazeserve.js" */

const SAMPLE_WINDOW_MS = 400; // the eyes reach a target before the pointer does, and leave it soon after the press
const SAMPLES_PER_FIXATION = 3;

/** The latest results that could become calibration samples. */
export class SampleBuffer {
  /** @type {api.Gaze[]} */
  #gazes = [];

  /**
   * @param {api.Gaze} gaze
   * @param {api.Tracker} tracker
   */
  addGaze(gaze, { cameraState }) {
    // With several faces in view, the service could take a sample from another person.
    const isUsable = gaze.status === "ok" && gaze.faces.length === 1 && !gaze.target && cameraState === "ok";
    if (isUsable) this.#gazes = [...this.#gazes, gaze].slice(-SAMPLES_PER_FIXATION);
  }

  /**
   * Label the results of the SAMPLE_WINDOW_MS before `endMs` with `position`.
   * @param {api.ClientPoint} position
   * @param {number} endMs Unix time.
   * @returns {api.LabeledFixation}
   */
  labelFixation(position, endMs) {
    const gazes = this.#gazes.filter(({ capture_ms }) => endMs - capture_ms <= SAMPLE_WINDOW_MS);
    return { target: toScreen(position), gazes };
  }
}
