// Replays gaze points on a full-screen 3x2 menu, and compares `DwellSelector` with a hit test of the same points.
//
// Usage: python -m loadtests.menu_points URL RECORDING... | node loadtests/menu_replay.js
//
// Each test frame is one trial, in which its point is held for the dwell time. That gives neither method any averaging.

import { json } from "node:stream/consumers";
import { DwellSelector } from "../service/gazeserve/web/client/dwell-selector.js";

const COLUMN_COUNT = 3;
const ROW_COUNT = 2;
const DWELL_MS = 1000;
const FRAME_INTERVAL_MS = 100;

function buildMenu({ width, height }) {
  const cellSize = { width: width / COLUMN_COUNT, height: height / ROW_COUNT };
  return Array.from({ length: COLUMN_COUNT * ROW_COUNT }, (_, id) => ({
    id,
    x: (id % COLUMN_COUNT) * cellSize.width,
    y: Math.floor(id / COLUMN_COUNT) * cellSize.height,
    ...cellSize,
  }));
}

function selectByHitTest({ point, targets }) {
  const isInside = ({ x, y, width, height }) =>
    point.x >= x && point.x < x + width && point.y >= y && point.y < y + height;
  return point ? targets.find(isInside)?.id : undefined;
}

function selectByLikelihood(frame) {
  const selector = new DwellSelector({ dwellMs: DWELL_MS });
  for (let timeMs = 0; timeMs <= DWELL_MS; timeMs += FRAME_INTERVAL_MS) {
    const selection = selector.update({ ...frame, timeMs }).find(({ type }) => type === "select");
    if (selection) return selection.id;
  }
}

/** Return a recording's trials in millimeters. `isCentered` moves each label, with its point, to its item's center. */
function buildTrials({ calibration, frames }, isCentered) {
  const screenSize = { width: calibration.layout.width_mm, height: calibration.layout.height_mm };
  const targets = buildMenu(screenSize);
  const toMm = ({ x, y }) => ({ x: x * screenSize.width, y: y * screenSize.height });
  return frames.flatMap((frame) => {
    const label = toMm(frame.target);
    const item = targets[selectByHitTest({ point: label, targets })];
    if (!item) return [];
    const point = frame.point && toMm(frame.point);
    if (point && isCentered) {
      point.x += item.x + item.width / 2 - label.x;
      point.y += item.y + item.height / 2 - label.y;
    }
    return { expectedId: item.id, frame: { point, targets, screenSize, meanError: calibration.error_mm } };
  });
}

function formatOutcomes(trials, selectTarget) {
  const outcomes = Object.groupBy(trials, ({ expectedId, frame }) => {
    const selectedId = selectTarget(frame);
    if (selectedId === undefined) return "absent";
    return selectedId === expectedId ? "right" : "wrong";
  });
  const formatPercentage = (outcome) => ((100 * (outcomes[outcome]?.length ?? 0)) / trials.length).toFixed(1);
  return ["right", "wrong", "absent"].map(formatPercentage).join(" / ");
}

const recordings = await json(process.stdin);
for (const isCentered of [false, true]) {
  const trialsByName = recordings.map((recording) => [recording.name, buildTrials(recording, isCentered)]);
  trialsByName.push(["all", trialsByName.flatMap(([, trials]) => trials)]);
  console.log(`Right / wrong / absent in percent, ${isCentered ? "at the items' centers" : "as recorded"}`);
  console.table(
    trialsByName.map(([name, trials]) => ({
      name,
      trials: trials.length,
      hitTest: formatOutcomes(trials, selectByHitTest),
      likelihood: formatOutcomes(trials, selectByLikelihood),
    })),
  );
}
