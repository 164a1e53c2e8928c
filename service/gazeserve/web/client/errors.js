// The client's error type, and the validation of options.

/** @import * as api from "../gazeserve.js" */

/** @implements {api.GazeError} */
export class GazeError extends Error {
  /**
   * @param {api.GazeError["code"]} code
   * @param {string} message
   * @param {number | null} [status]
   */
  constructor(code, message, status = null) {
    super(message);
    this.name = "GazeError";
    this.code = code;
    this.status = status;
    /** @type {api.Status | undefined} */
    this.gazeStatus = undefined;
  }
}

/**
 * @param {string} name
 * @param {number} value
 * @param {number} min Exclusive.
 * @param {number} max Exclusive.
 */
export function requireInRange(name, value, min, max) {
  if (typeof value === "number" && value > min && value < max) return value;
  throw new RangeError(`${name} must be a number above ${min} and below ${max}, got ${value}`);
}
