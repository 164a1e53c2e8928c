// Edits an installation's exclusion masks, over this computer's camera if its session belongs to that installation.
// Coordinates are fractions of the frame as it is sent, which is not mirrored.

import { createElement, getElement, setText } from "./dom.js";
import { RectEditor } from "./rect-editor.js";
import { state, updateState, watchState } from "./state.js";
import { addTrackerListener } from "./tracking.js";

/** @import { Rect } from "./dom.js" */

const DEFAULT_MASK = { x: 0.4, y: 0.1, width: 0.2, height: 0.3 };

const section = getElement("mask-section");
const editor = getElement("mask-editor");
const video = getElement("mask-video");
const rectEditor = new RectEditor(editor, editor, {
  onAdd: addMask,
  onChange: () => updateState({ hasUnsavedChanges: true }),
  onRemove: removeMask,
});

/** @returns {Rect[]} */
function getMasks() {
  return state.installation?.exclusion_masks ?? [];
}

/** @param {Rect[]} masks */
function setMasks(masks) {
  updateState({ installation: { ...state.installation, exclusion_masks: masks }, hasUnsavedChanges: true });
}

/** @param {Rect} rect */
function addMask(rect) {
  setMasks([...getMasks(), { ...rect }]);
  getElement("mask-boxes").lastChild.focus();
}

/** @param {Rect} mask */
function removeMask(mask) {
  setMasks(getMasks().filter((candidate) => candidate !== mask));
  getElement("add-mask").focus();
}

function renderMasks() {
  const masks = getMasks();
  const boxes = masks.map((mask, index) => rectEditor.createBox(mask, `Mask ${index + 1}`, "mask-editor-help"));
  const removeButtons = masks.map((mask, index) =>
    createElement("button", { onclick: () => removeMask(mask) }, `Remove mask ${index + 1}`),
  );
  getElement("mask-boxes").replaceChildren(...boxes);
  getElement("mask-buttons").replaceChildren(...removeButtons);
  setText("mask-count", masks.length ? `(${masks.length})` : "");
}

/** Show the tracker's camera while the section is expanded. Masks refer to the upright frame, so not a rotated one. */
function renderCamera() {
  const isExhibitCamera = state.isTracking && state.session?.installation === state.installation?.name;
  const isShown = section.open && isExhibitCamera && !state.installation?.screen.camera_rotation_deg;
  const stream = isShown ? getElement("video").srcObject : null;
  if (video.srcObject !== stream) video.srcObject = stream;
  getElement("mask-camera-note").hidden = Boolean(stream);
}

video.onresize = () => editor.style.setProperty("--aspect-ratio", video.videoWidth / video.videoHeight || "");
section.ontoggle = renderCamera;
getElement("add-mask").onclick = () => addMask(DEFAULT_MASK);
addTrackerListener("gaze", renderCamera); // the tracker replaces its stream when a camera is reconnected
watchState(["tracker", "installation"], renderCamera);
watchState(["installation"], renderMasks);
