// Draws, moves, resizes and names an installation's regions, by pointer, touch or keyboard.
// All positions and sizes are in normalized screen coordinates.

import { createElement, getElement, setText } from "./dom.js";
import { createId } from "./installation.js";
import { isOnScreen } from "./math.js";
import { ARROW_STEP, RectEditor } from "./rect-editor.js";
import { state, updateState, watchState } from "./state.js";

/** @import { Rect } from "./dom.js" */
/** @typedef {Rect & {name: string, id: string, slide?: string}} Region */

const MAX_NAME_LENGTH = 100;
/** The 3x2 grid that "Add a region" cycles through. */
const DEFAULT_RECTS = [0.04, 0.52].flatMap((y) =>
  [0.025, 0.35, 0.675].map((x) => ({ x, y, width: 0.3, height: 0.44 })),
);

const wall = getElement("region-wall");
const wallCheckbox = getElement("show-wall");
const rectEditor = new RectEditor(getElement("region-editor"), wall, {
  onAdd: addRegion,
  onChange: () => updateState({ hasUnsavedChanges: true }),
  onRemove: removeRegion,
});

/** @returns {Region[]} */
function getRegions() {
  return state.installation?.regions ?? [];
}

/** @param {Region[]} regions */
function setRegions(regions) {
  updateState({ installation: { ...state.installation, regions }, hasUnsavedChanges: true });
}

/** Return the regions that are present during the selected slide. */
function getVisibleRegions() {
  return getRegions().filter(({ slide }) => !slide || slide === state.selectedSlide?.id);
}

/** Mark the regions with a side shorter than the set-up can resolve. */
function renderSizeWarning() {
  const { screen, min_region_mm } = state.installation ?? {};
  const smallRegions = getVisibleRegions().filter((region, index) => {
    const isSmall =
      Boolean(screen.width_mm) &&
      Math.min(region.width * screen.width_mm, region.height * screen.height_mm) < min_region_mm;
    return getElement("editor-regions").children[index].classList.toggle("too-small", isSmall);
  });
  const names = smallRegions.map(({ name }) => `“${name}”`).join(", ");
  const warning = `Too small to measure reliably here: ${names}. Each side needs about ${Math.round(min_region_mm / 10)} cm.`;
  setText("small-region-warning", names && warning);
}

/** Show the wall if the operator asks for it, or if a region extends past the screen. */
function renderWall() {
  const overhangs = getRegions().flatMap(({ x, y, width, height }) => [-x, -y, x + width - 1, y + height - 1]);
  const requiredMargin = Math.ceil(Math.max(0, ...overhangs.map((overhang) => overhang - ARROW_STEP)));
  wallCheckbox.checked ||= requiredMargin > 0;
  rectEditor.margin = Math.max(requiredMargin, Number(wallCheckbox.checked));
  wall.style.setProperty("--wall-scale", 1 + 2 * rectEditor.margin);
}

/**
 * @param {Region} region
 * @param {number} index
 * @param {HTMLElement} box The region's box, whose label follows the name field.
 */
function createListItem(region, index, box) {
  const nameInput = createElement("input", {
    value: region.name,
    maxLength: MAX_NAME_LENGTH,
    required: true,
    ariaLabel: `Name of region ${index + 1}`,
  });
  nameInput.oninput = () => {
    region.name = nameInput.value;
    box.firstChild.textContent = nameInput.value;
    updateState({ hasUnsavedChanges: true });
  };
  const removeButton = createElement("button", { className: "icon", ariaLabel: `Remove region ${index + 1}` }, "×");
  removeButton.onclick = () => removeRegion(region);
  return createElement("li", {}, nameInput, removeButton);
}

function renderRegions() {
  const regions = getVisibleRegions();
  const boxes = regions.map((region) => rectEditor.createBox(region, region.name, "region-editor-help"));
  const listItems = regions.map((region, index) => createListItem(region, index, boxes[index]));
  getElement("editor-regions").replaceChildren(...boxes);
  getElement("region-list").replaceChildren(...listItems);
  renderWall();
  renderSizeWarning();
}

/**
 * Add a region with an unused default name, and select that name for editing.
 * @param {Rect} rect
 */
function addRegion(rect) {
  const regions = getRegions();
  let suffix = regions.length + 1;
  while (regions.some(({ name }) => name === `Region ${suffix}`)) suffix++;
  const slideField = state.installation.slides.length > 1 && isOnScreen(rect) && { slide: state.selectedSlide.id };
  setRegions([...regions, { id: createId(), name: `Region ${suffix}`, ...rect, ...slideField }]);
  const nameInput = getElement("region-list").lastChild.firstChild;
  nameInput.focus();
  nameInput.select();
}

/** @param {Region} region */
function removeRegion(region) {
  setRegions(getRegions().filter((candidate) => candidate !== region));
  getElement("add-region").focus();
}

wallCheckbox.onchange = renderWall;
getElement("add-region").onclick = () => addRegion(DEFAULT_RECTS[getRegions().length % DEFAULT_RECTS.length]);
watchState(["installation", "selectedSlideId"], renderRegions);
watchState(["hasUnsavedChanges"], renderSizeWarning);
