// The page's entry point: loads its modules, and resumes the session of the URL or of this tab.

import { GazeError } from "../gazeserve.js";
import "./api-key.js";
import "./calibration.js";
import { getElement } from "./dom.js";
import { hideError, showError } from "./errors.js";
import { refreshExhibit } from "./exhibit-player.js";
import "./gaze-markers.js";
import { openInstallation } from "./installation.js";
import { showExhibit } from "./live-view.js";
import "./mask-editor.js";
import "./navigation.js";
import "./office.js";
import "./playlist.js";
import "./preview.js";
import "./pursuit-cue.js";
import "./recording.js";
import "./region-editor.js";
import "./report.js";
import { loadSession } from "./session.js";
import { state, updateState } from "./state.js";
import { storedInstallationName } from "./storage.js";
import { ensureTracker } from "./tracking.js";

const RETRY_INTERVAL_MS = 5000;
const RETRYABLE_ERROR_CODES = ["unreachable", "camera_missing", "camera_busy"];
const OPERATOR_STEPS = ["exhibit", "report"];

/** @type {string | undefined} The step of this history entry, after a reload. */
const restoredStep = history.state?.step;

async function initializePage() {
  updateState({ features: await state.service.call("GET", "/v1/features") });
  if (state.withdrawalSessionId) return;
  if (!isSecureContext) showError(new GazeError("insecure", "The page is not in a secure context."));
  await loadSession();
  if (!state.isCounting) return reopenInstallation();
  const installationName = state.session.installation;
  updateState({ step: restoredStep === "report" && !state.isLocked ? "report" : "exhibit" });
  if (!state.isLocked) await openInstallation(installationName);
  await refreshExhibit();
  if (state.isExhibitStopped) return;
  await (state.step === "exhibit" ? showExhibit() : ensureTracker());
}

/** After a reload at one of the operator's steps, open the installation that it showed. */
async function reopenInstallation() {
  const name = storedInstallationName.get();
  if (name && !state.isLocked && OPERATOR_STEPS.includes(restoredStep)) await openInstallation(name);
}

/** Retry transient errors, because an unattended exhibit may start before its camera or the service. */
async function initializeWithRetry() {
  try {
    await initializePage();
  } catch (error) {
    showError(error);
    const isRetryable = RETRYABLE_ERROR_CODES.includes(error.code) || error.status >= 500;
    if (!isRetryable) return;
    setTimeout(() => {
      hideError();
      initializeWithRetry();
    }, RETRY_INTERVAL_MS);
  }
}

for (const input of document.querySelectorAll("input")) if (input.readOnly) input.onfocus = () => input.select();
getElement("dismiss-error").onclick = hideError;
updateState({ step: state.step });
initializeWithRetry();
