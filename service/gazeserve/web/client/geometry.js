// Points and sizes in a plane.

/** @typedef {{x: number, y: number}} Vector */
/** @typedef {{width: number, height: number}} Size */

/**
 * @param {Vector} start
 * @param {Vector} end
 */
export function computeDistance(start, end) {
  return Math.hypot(end.x - start.x, end.y - start.y);
}
