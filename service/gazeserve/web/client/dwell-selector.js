// Selection of targets by dwell.
// It uses no browser API. Lengths are in any one unit, such as millimeters, and times in milliseconds.

import { requireInRange } from "./errors.js";
import { computeDistance } from "./geometry.js";

/** @import * as api from "../gazeserve.js" */
/** @import { Size, Vector } from "./geometry.js" */

const DEFAULT_DWELL_MS = 1000;
const DEFAULT_MIN_PROBABILITY = 0.8;
const OFF_SCREEN_DENSITY_RATIO = 0.25;
const HOLD_PROBABILITY = 0.3; // below this, the gaze is outside the active target
const LEAVE_DELAY_MS = 300; // longer than a glance
const GAZE_LOSS_DELAY_MS = 600; // longer than a blink
const SELECTION_EXPIRY_MS = 2000; // without a gaze point for this long, the same target can be selected again
const MAX_STEP_MS = 250; // a gap between frames adds at most this to a dwell
const MEAN_ERROR_TO_STD_RATIO = Math.sqrt(Math.PI / 2); // of the Rayleigh distribution
const LOGISTIC_SCALE = 1.702; // at which the logistic CDF is within 0.01 of the normal CDF, with heavier tails

/** @param {number[]} values */
function computeSum(values) {
  return values.reduce((sum, value) => sum + value, 0);
}

/**
 * Return the probability that `mean` plus an error with standard deviation `std` is in [start, start + length].
 * @param {number} mean
 * @param {number} std
 * @param {number} start
 * @param {number} length
 */
function computeIntervalProbability(mean, std, start, length) {
  const computeCdf = (/** @type {number} */ value) => 1 / (1 + Math.exp((-LOGISTIC_SCALE * (value - mean)) / std));
  return computeCdf(start + length) - computeCdf(start);
}

/**
 * Return each target's posterior probability of being looked at, given the measured `point`.
 *
 * The priors are uniform densities: 1 / area for each target, 1 / screen area for the rest of the screen, and a
 * fraction of that beyond it. Small targets thus attract nearby points, and points far from all targets select nothing.
 * @template Id
 * @param {Vector} point
 * @param {api.SelectorFrame<Id>} frame
 * @returns {Map<Id, number>}
 */
function computeTargetProbabilities(point, { targets, meanError, screenSize }) {
  const std = meanError / MEAN_ERROR_TO_STD_RATIO;
  const computeInsideProbability = (/** @type {Vector & Size} */ { x, y, width, height }) =>
    computeIntervalProbability(point.x, std, x, width) * computeIntervalProbability(point.y, std, y, height);
  const insideProbabilities = targets.map(computeInsideProbability);
  const likelihoods = targets.map(({ width, height }, index) => insideProbabilities[index] / (width * height) || 0);

  const onScreenProbability = computeInsideProbability({ x: 0, y: 0, ...screenSize });
  const blankProbability = Math.max(onScreenProbability - computeSum(insideProbabilities), 0);
  const noTargetWeight = blankProbability + OFF_SCREEN_DENSITY_RATIO * (1 - onScreenProbability);
  const total = computeSum(likelihoods) + noTargetWeight / (screenSize.width * screenSize.height);
  return new Map(targets.map(({ id }, index) => [id, likelihoods[index] / total]));
}

/**
 * @template Id
 * @implements {api.DwellSelector<Id>}
 */
export class DwellSelector {
  #dwellMs;
  #minProbability;
  /** @type {{id: Id, elapsedMs: number, lastInsideMs: number, isSelected: boolean} | null} */
  #dwell = null;
  /**
   * The gaze point of the last selection. Whichever target is there cannot be entered until the gaze has moved away,
   * so that neither a long blink nor a new menu under the same gaze selects again.
   * @type {{point: Vector, lastInsideMs: number} | null}
   */
  #lastSelection = null;
  #previousMs = -Infinity;

  /** @param {api.SelectorOptions} [options] */
  constructor({ dwellMs = DEFAULT_DWELL_MS, minProbability = DEFAULT_MIN_PROBABILITY } = {}) {
    this.#dwellMs = requireInRange("dwellMs", dwellMs, 0, Infinity);
    this.#minProbability = requireInRange("minProbability", minProbability, 0.5, 1);
  }

  /** @param {api.SelectorFrame<Id>} frame */
  update(frame) {
    const { timeMs, point } = frame;
    requireInRange("meanError", frame.meanError, 0, Infinity);
    const stepMs = Math.min(Math.max(timeMs - this.#previousMs, 0), MAX_STEP_MS);
    this.#previousMs = timeMs;
    const probabilities = point ? computeTargetProbabilities(point, frame) : new Map();
    const blockedIds = this.#updateLastSelection(frame, probabilities);

    const events = this.#dwell ? this.#continueDwell(frame, probabilities.get(this.#dwell.id) ?? 0, stepMs) : [];
    if (this.#dwell) return events;
    for (const [id, probability] of probabilities) {
      if (probability < this.#minProbability || blockedIds.includes(id)) continue;
      this.#dwell = { id, elapsedMs: 0, lastInsideMs: timeMs, isSelected: false };
      events.push({ type: "enter", id, progress: 0 });
    }
    return events;
  }

  reset() {
    this.#lastSelection = null;
    return this.cancelDwell();
  }

  /** @returns {api.SelectorEvent<Id>[]} */
  cancelDwell() {
    const dwell = this.#dwell;
    this.#dwell = null;
    return dwell ? [{ type: "leave", id: dwell.id, progress: 0 }] : [];
  }

  /**
   * Advance, pause or end the active dwell. It advances only while its target is unambiguous.
   * @param {api.SelectorFrame<Id>} frame
   * @param {number} probability Of the dwell's target.
   * @param {number} stepMs
   * @returns {api.SelectorEvent<Id>[]}
   */
  #continueDwell({ timeMs, point, targets }, probability, stepMs) {
    const dwell = this.#dwell;
    if (!dwell || !targets.some(({ id }) => id === dwell.id)) return this.cancelDwell();
    if (probability >= HOLD_PROBABILITY) dwell.lastInsideMs = timeMs;
    if (timeMs - dwell.lastInsideMs >= (point ? LEAVE_DELAY_MS : GAZE_LOSS_DELAY_MS)) return this.cancelDwell();
    if (!point || dwell.isSelected || probability < this.#minProbability) return [];

    dwell.elapsedMs += stepMs;
    const { id } = dwell;
    const progress = Math.min(dwell.elapsedMs / this.#dwellMs, 1);
    if (progress < 1) return [{ type: "progress", id, progress }];
    dwell.isSelected = true;
    this.#lastSelection = { point, lastInsideMs: timeMs };
    return [
      { type: "progress", id, progress },
      { type: "select", id, progress },
    ];
  }

  /**
   * Clear `#lastSelection` once the gaze has moved away from it, and return the ids of the targets that it blocks.
   * @param {api.SelectorFrame<Id>} frame
   * @param {Map<Id, number>} probabilities
   */
  #updateLastSelection(frame, probabilities) {
    const selection = this.#lastSelection;
    if (!selection) return [];
    const { timeMs, point, meanError } = frame;
    const blockedIds = [...computeTargetProbabilities(selection.point, frame)]
      .filter(([, probability]) => probability >= HOLD_PROBABILITY)
      .map(([id]) => id);
    const isNearSelection = point && computeDistance(point, selection.point) <= meanError;
    const isOnBlockedTarget = blockedIds.some((id) => (probabilities.get(id) ?? 0) >= HOLD_PROBABILITY);
    if (isNearSelection || isOnBlockedTarget) selection.lastInsideMs = timeMs;
    if (timeMs - selection.lastInsideMs >= (point ? LEAVE_DELAY_MS : SELECTION_EXPIRY_MS)) this.#lastSelection = null;
    return blockedIds;
  }
}
