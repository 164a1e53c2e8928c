// Opens, saves and deletes an installation, and counts its visitors in a walk_up session.

import { bindAction } from "./actions.js";
import { getElement, setText } from "./dom.js";
import { PageError, ignoreNotFound, showError } from "./errors.js";
import { getConfiguredScreen } from "./screen-form.js";
import { switchSession } from "./session.js";
import { state, updateState, watchState } from "./state.js";
import { storedInstallationName } from "./storage.js";
import { ensureTracker } from "./tracking.js";

/** @import { Screen } from "../gazeserve.js" */

const EXHIBIT_TTL_S = 365 * 86_400; // the exhibit link must stay valid while a venue is closed for a season
const MM_PER_M = 1000;
const DEFAULT_ASPECT_RATIO = 16 / 9;

const nameInput = getElement("installation-name");
/** @type {Map<string, string>} */
const linkIdsByInstallation = new Map();
/**
 * The links that this page has created. The service stores only a hash of a session's id, and cannot return it again.
 * @type {Map<string, string>}
 */
export const sessionIdsByLinkId = new Map();

/**
 * Return the API path of an installation.
 * @param {string} [name] Default: that of the open installation.
 */
export function getInstallationPath(name = state.installation.name) {
  return `/v1/installations/${encodeURIComponent(name)}`;
}

/** Return a random id for a region or a slide. */
export function createId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/**
 * Make a response of the service the open installation, or close it with null.
 * @param {any} installation
 */
export function setInstallation(installation) {
  if (installation) nameInput.value = installation.name;
  storedInstallationName.set(installation?.name ?? null);
  updateState({ installation, hasUnsavedChanges: false });
}

/** @param {string} name Folded as the service does when it rejects a name as too similar to another. */
function foldName(name) {
  return name.normalize("NFKC").toUpperCase().replaceAll("’", "'").replace(/\s+/g, " ").trim();
}

/** @param {string} name Matched exactly, or else regardless of case. */
async function fetchInstallation(name) {
  const { installations } = await state.service.call("GET", "/v1/installations");
  const matches = installations.filter((summary) => foldName(summary.name) === foldName(name));
  const match = matches.find((summary) => summary.name === name) ?? matches[0];
  return match && state.service.call("GET", getInstallationPath(match.name));
}

/**
 * Fetch an installation into the state. This page stops counting for any other.
 * @param {string} name
 * @param {{createIfMissing?: boolean}} [options]
 */
export async function openInstallation(name, { createIfMissing = false } = {}) {
  let installation = await fetchInstallation(name);
  if (!installation && createIfMissing) {
    if (name.includes("/")) throw new PageError("That name cannot be used", "Leave out the slash.");
    const options = { headers: { "If-None-Match": "*" } };
    installation = await state.service.call(
      "PUT",
      getInstallationPath(name),
      { screen: getConfiguredScreen() },
      options,
    );
  }
  if (!installation) {
    throw new PageError("No such installation", `Nothing here is named “${name}”. Begin one under Exhibit.`);
  }
  const countedName = state.isCounting && state.session.installation;
  if (countedName && countedName !== installation.name) {
    switchSession(null);
    showError(
      new PageError(
        `This computer has stopped counting at ${countedName}`,
        "It counts only for the open installation.",
      ),
    );
  }
  setInstallation(installation);
}

/**
 * Open an installation at the operator's request, and create it under Exhibit if it is new.
 * @param {string} name
 */
export async function switchInstallation(name) {
  try {
    if (state.hasUnsavedChanges && !confirm("Discard the changes that are not saved?")) return;
    if (!state.hasUnsavedChanges && state.installation?.name !== name) updateState({ installation: null });
    await openInstallation(name, { createIfMissing: state.step === "exhibit" });
  } finally {
    if (state.installation) nameInput.value = state.installation.name;
  }
}

/**
 * Save the unsaved edits and `changes`. It never overwrites a newer version, or recreates a deleted installation.
 * @param {object} [changes] Fields of the installation. Without any edits, the latest version is loaded instead.
 */
export async function saveInstallation(changes = {}) {
  const { name, etag, regions, slides, exclusion_masks } = state.installation;
  const body = { ...(state.hasUnsavedChanges && { regions, slides, exclusion_masks }), ...changes };
  if (regions.some((region) => !region.name.trim()))
    throw new PageError("A region has no name", "Name it, or remove it.");
  const path = getInstallationPath();
  const headers = { "If-Match": "regions" in body || "screen" in body ? etag : "*" };
  try {
    setInstallation(await state.service.call("PUT", path, body, { headers }));
  } catch (error) {
    if (error.status !== 412) throw error;
    if (await state.service.call("GET", path).catch(ignoreNotFound)) {
      throw new PageError("Not saved: it was changed elsewhere", `Open “${name}” again, then repeat your changes.`);
    }
    throw new PageError("This installation has been deleted", `“${name}” was deleted after this page opened it.`);
  }
}

/** Create a walk_up session in the open installation, and return its id. */
export async function createLink() {
  const body = { installation: state.installation.name, mode: "walk_up", ttl_s: EXHIBIT_TTL_S };
  const { id, link_id } = await state.service.call("POST", "/v1/sessions", body);
  sessionIdsByLinkId.set(link_id, id);
  return link_id;
}

/** @param {Screen} screen */
function formatScreenSize({ width_mm, height_mm }) {
  return `${width_mm / 10} × ${height_mm / 10} cm`;
}

/** @param {Screen} screen */
export function computeAspectRatio({ width_mm, height_mm, width_px, height_px }) {
  return width_mm / height_mm || width_px / height_px || DEFAULT_ASPECT_RATIO;
}

/** Apply the installation's aspect ratio, and offer to replace its screen if the local one differs. */
function renderInstallationScreen() {
  if (!state.installation) return;
  const savedScreen = state.installation.screen;
  const localScreen = getConfiguredScreen();
  const geometryFields = Object.keys(localScreen).filter((field) => !field.endsWith("_px"));
  const isMismatch = geometryFields.some((field) => localScreen[field] !== savedScreen[field]);
  const description = savedScreen.width_mm
    ? `Its screen is ${formatScreenSize(savedScreen)}.`
    : "Its screen's size is a guess.";
  const hint = isMismatch
    ? `The one described here (${formatScreenSize(localScreen)}) or its camera differs.`
    : "Describe it under Screen.";
  setText("screen-mismatch-message", `${description} ${hint}`);
  getElement("screen-mismatch").hidden = Boolean(savedScreen.width_mm) && !isMismatch;
  getElement("replace-screen").hidden = !isMismatch;
  getElement("content").style.setProperty("--aspect-ratio", computeAspectRatio(savedScreen));
}

function renderCountingStatus() {
  if (!state.isCounting) return;
  const idleStatus = state.isExhibitStopped ? "The office has stopped the exhibit" : "The camera is off";
  const status = state.isTracking ? "Counting visitors" : idleStatus;
  setText("counting-title", `${status} at ${state.session.installation}`);
  getElement("exhibit-link").value = location.href;
}

watchState(["installation", "step"], renderInstallationScreen);
watchState(["step"], () => setText("open-installation", state.step === "exhibit" ? "Create or open" : "Open"));
watchState(["hasUnsavedChanges"], () => setText("save-status", state.hasUnsavedChanges ? "Not saved yet" : "Saved"));
watchState(["session", "tracker", "exhibit"], renderCountingStatus);
watchState(["installation"], () => {
  if (state.installation) getElement("visitor-distance").value = state.installation.viewing_distance_mm / MM_PER_M;
});

nameInput.value = storedInstallationName.get() ?? "";
addEventListener("beforeunload", (event) => {
  if (state.hasUnsavedChanges) event.preventDefault();
});
bindAction("save-regions", () => saveInstallation());
bindAction("visitor-distance", (input) => {
  if (input.reportValidity()) return saveInstallation({ viewing_distance_mm: MM_PER_M * input.valueAsNumber });
});
bindAction("replace-screen", () => saveInstallation({ screen: getConfiguredScreen() }));

bindAction("installation-form", () => switchInstallation(nameInput.value.trim()));

bindAction("start-counting", async () => {
  await saveInstallation({ stopped: false });
  const { name } = state.installation;
  const { links } = await state.service.call("GET", `${getInstallationPath()}/links`);
  if (!links.some(({ id }) => id === linkIdsByInstallation.get(name))) {
    linkIdsByInstallation.set(name, await createLink());
  }
  switchSession(sessionIdsByLinkId.get(linkIdsByInstallation.get(name)));
  await ensureTracker();
  getElement("show-exhibit").focus();
});

bindAction("stop-counting", () => {
  switchSession(null);
  getElement("start-counting").focus();
});

bindAction("delete-installation", async () => {
  const { name } = state.installation;
  if (!confirm(`Delete “${name}” with all its totals and exhibit links? This cannot be undone.`)) return;
  if (state.session?.installation === name) switchSession(null);
  await state.service.call("DELETE", getInstallationPath());
  linkIdsByInstallation.delete(name);
  setInstallation(null);
  nameInput.focus();
});
