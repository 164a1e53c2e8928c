// The public exports.

import { DwellSelector } from "./dwell-selector.js";
import { GazeError } from "./errors.js";
import { GazeTargets } from "./gaze-targets.js";
import { ImplicitCalibrator } from "./implicit-calibrator.js";
import { describeScreen, toPage, toScreen } from "./screen-geometry.js";
import { Service } from "./service.js";
import { Tracker } from "./tracker.js";

export {
  DwellSelector,
  GazeError,
  GazeTargets,
  ImplicitCalibrator,
  Service,
  Tracker,
  describeScreen,
  toPage,
  toScreen,
};
