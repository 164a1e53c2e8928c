// The calibration procedure: shows targets, collects their samples, and fits.

import { GazeError } from "./errors.js";
import { toPage } from "./screen-geometry.js";

/** @import * as api from "../gazeserve.js" */

const CALIBRATION_TARGET_TIMEOUT_MS = 3000;
const INWARD_FRACTION = 0.4; // of an unreadable target's distance from the viewport's center
const MAX_INITIAL_SKIPPED_TARGETS = 2; // then the cause is the viewer or the light, not the target's position
const MIN_READABLE_TARGETS = 3;
const CLEANUP_TIMEOUT_MS = 1000;

/** @param {unknown} error */
export function isRejectedFit(error) {
  return error instanceof GazeError && error.status === 422;
}

/**
 * Delete the session's samples, so that bad ones do not fail later fits. The calibration stays, as their prior.
 * It gives up quickly during an outage.
 * @param {api.Tracker} tracker
 */
export async function discardSamples(tracker) {
  const signal = AbortSignal.timeout(CLEANUP_TIMEOUT_MS);
  await tracker.call("DELETE", "/calibration/samples", undefined, { signal }).catch(() => {});
}

/** @param {api.ClientPoint} position */
function moveInward({ clientX, clientY }) {
  return {
    clientX: clientX + INWARD_FRACTION * (innerWidth / 2 - clientX),
    clientY: clientY + INWARD_FRACTION * (innerHeight / 2 - clientY),
  };
}

/** @param {api.ClientPoint} point */
function isInViewport({ clientX, clientY }) {
  return clientX > 0 && clientY > 0 && clientX < innerWidth && clientY < innerHeight;
}

/**
 * Show `count` targets and fit the session's calibration, then repeat the outlier targets once and fit again.
 * @param {api.Tracker} tracker
 * @param {api.CalibrateOptions & {signal: AbortSignal}} options `signal` must abort when `tracker` stops.
 */
export async function runCalibration(tracker, { count = 9, refine = false, ...options }) {
  const { signal } = options;
  const targetsPath = `/v1/calibration/targets?count=${count}`;
  /** @type {{targets: api.ScreenPoint[]}} */
  const { targets } = await tracker.service.call("GET", targetsPath, undefined, { signal });
  // Only the samples are deleted, so the current calibration applies until a fit succeeds, even if this page closes.
  if (!refine) await tracker.call("DELETE", "/calibration/samples", undefined, { signal });
  const positions = targets.map(({ x, y }) => ({ clientX: x * innerWidth, clientY: y * innerHeight }));
  let calibration;
  try {
    calibration = await collectAndFit(tracker, positions, options);
  } catch (error) {
    await discardSamples(tracker);
    throw error;
  }
  const outliers = calibration.repeat.map(toPage).filter(isInViewport);
  if (outliers.length === 0) return calibration;
  // The first fit already applies, so a failure of the second does not fail the call.
  return collectAndFit(tracker, outliers, options).catch(async (error) => {
    if (!(error instanceof GazeError || signal.aborted)) throw error;
    if (isRejectedFit(error)) await discardSamples(tracker);
    return calibration;
  });
}

/**
 * Show a target at each position, collect its samples, and fit the session's calibration on the readable targets.
 * @param {api.Tracker} tracker
 * @param {api.ClientPoint[]} positions
 * @param {api.CalibrateOptions} options
 * @returns {Promise<api.Calibration>}
 */
async function collectAndFit(tracker, positions, options) {
  const errors = [];
  for (const [index, position] of positions.entries()) {
    const error = await collectTarget(tracker, position, index, positions.length, options);
    if (!error) continue;
    errors.push(error);
    const isNoneReadable = errors.length === index + 1 && errors.length >= MAX_INITIAL_SKIPPED_TARGETS;
    const maxReadableCount = positions.length - errors.length;
    if (isNoneReadable || maxReadableCount < Math.min(MIN_READABLE_TARGETS, positions.length)) throw error;
  }
  return tracker.call("POST", "/calibration", undefined, { signal: options.signal });
}

/**
 * Collect the samples of one target, moving it inward once if it is unreadable.
 * @param {api.Tracker} tracker
 * @param {api.ClientPoint} position
 * @param {number} index
 * @param {number} count
 * @param {api.CalibrateOptions} options
 * @returns {Promise<GazeError | null>} The `unreadable` error, if the target was skipped.
 */
async function collectTarget(tracker, position, index, count, { show, onUnreadable, ...lookOptions }) {
  /** @param {api.ClientPoint} attemptPosition */
  const collectSamples = async (attemptPosition) => {
    await show(attemptPosition, index, count);
    try {
      await tracker.look(attemptPosition, { timeoutMs: CALIBRATION_TARGET_TIMEOUT_MS, ...lookOptions, keep: true });
      return null;
    } catch (error) {
      if (error instanceof GazeError && error.code === "unreadable") return error;
      throw error;
    }
  };
  const firstError = await collectSamples(position);
  if (!firstError) return null;
  const secondError = await collectSamples(moveInward(position));
  const status = /** @type {api.Status} */ (firstError.gazeStatus);
  onUnreadable?.({ position, status, outcome: secondError ? "skipped" : "moved" });
  return secondError;
}
