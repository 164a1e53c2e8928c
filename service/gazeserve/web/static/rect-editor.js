// Draws, moves and resizes rectangles by pointer, touch or keyboard. Coordinates are fractions of an element's size.

import { createElement, setRect } from "./dom.js";
import { clamp } from "./math.js";

/** @import { ScreenPoint } from "../gazeserve.js" */
/** @import { Rect } from "./dom.js" */

export const ARROW_STEP = 0.01;
const MIN_SIZE = 0.03;
const OFFSETS_BY_KEY = {
  ArrowLeft: { x: -ARROW_STEP, y: 0 },
  ArrowRight: { x: ARROW_STEP, y: 0 },
  ArrowUp: { x: 0, y: -ARROW_STEP },
  ArrowDown: { x: 0, y: ARROW_STEP },
};

/** @param {number} coordinate */
function roundCoordinate(coordinate) {
  return Math.round(coordinate * 1000) / 1000;
}

export class RectEditor {
  /** How far a rectangle may extend past each edge, in sizes of the element. */
  margin = 0;
  #element;
  #callbacks;

  /**
   * @param {HTMLElement} element Defines the coordinates, and contains the boxes.
   * @param {HTMLElement} drawingArea A drag that starts in it draws a new rectangle.
   * @param {{onAdd: (rect: Rect) => void, onChange: () => void, onRemove: (rect: any) => void}} callbacks
   */
  constructor(element, drawingArea, callbacks) {
    this.#element = element;
    this.#callbacks = callbacks;
    drawingArea.onpointerdown = (event) => this.#startDrawing(event);
  }

  /**
   * Return a focusable box that edits `rect` in place.
   * @param {Rect} rect
   * @param {string} label
   * @param {string} helpId The id of the element that describes the keys.
   */
  createBox(rect, label, helpId) {
    const resizeHandle = createElement("i");
    const box = createElement("button", { className: "region" }, createElement("span", {}, label), resizeHandle);
    box.setAttribute("aria-describedby", helpId);
    setRect(box, rect);

    /** @type {(initialRect: Rect, offset: ScreenPoint, isResize: boolean) => void} */
    const applyOffset = (initialRect, offset, isResize) => {
      const changes = isResize ? this.#resizeRect(initialRect, offset) : this.#translateRect(initialRect, offset);
      if (Object.entries(changes).every(([name, value]) => rect[name] === value)) return;
      Object.assign(rect, changes);
      setRect(box, rect);
      this.#callbacks.onChange();
    };

    box.onpointerdown = (event) => {
      const initialRect = { ...rect };
      const isResize = event.target === resizeHandle;
      this.#startDrag(event, (start, current) => {
        applyOffset(initialRect, { x: current.x - start.x, y: current.y - start.y }, isResize);
      });
    };
    box.onkeydown = (event) => {
      if (event.key === "Delete" || event.key === "Backspace") this.#callbacks.onRemove(rect);
      const offset = OFFSETS_BY_KEY[event.key];
      if (!offset) return;
      event.preventDefault();
      applyOffset(rect, offset, event.shiftKey);
    };
    return box;
  }

  /**
   * Return the position of `rect` moved by `offset`, within the margin.
   * @param {Rect} rect
   * @param {ScreenPoint} offset
   */
  #translateRect({ x, y, width, height }, offset) {
    return {
      x: roundCoordinate(clamp(x + offset.x, -this.margin, 1 + this.margin - width)),
      y: roundCoordinate(clamp(y + offset.y, -this.margin, 1 + this.margin - height)),
    };
  }

  /**
   * Return the size of `rect` with its bottom right corner moved by `offset`, within the margin.
   * @param {Rect} rect
   * @param {ScreenPoint} offset
   */
  #resizeRect({ x, y, width, height }, offset) {
    return {
      width: roundCoordinate(clamp(width + offset.x, MIN_SIZE, 1 + this.margin - x)),
      height: roundCoordinate(clamp(height + offset.y, MIN_SIZE, 1 + this.margin - y)),
    };
  }

  /** @param {PointerEvent} event */
  #getPointerPosition({ clientX, clientY }) {
    const { left, top, width, height } = this.#element.getBoundingClientRect();
    return {
      x: roundCoordinate(clamp((clientX - left) / width, -this.margin, 1 + this.margin)),
      y: roundCoordinate(clamp((clientY - top) / height, -this.margin, 1 + this.margin)),
    };
  }

  /**
   * Capture the pointer of a pointerdown `event` until it is released.
   * @param {PointerEvent} event
   * @param {(start: ScreenPoint, current: ScreenPoint) => void} onMove
   * @param {() => void} [onEnd]
   */
  #startDrag(event, onMove, onEnd) {
    event.stopPropagation();
    const start = this.#getPointerPosition(event);
    const element = /** @type {HTMLElement} */ (event.currentTarget);
    element.setPointerCapture(event.pointerId);
    element.onpointermove = (moveEvent) => onMove(start, this.#getPointerPosition(moveEvent));
    element.onlostpointercapture = () => {
      element.onpointermove = null;
      element.onlostpointercapture = null;
      onEnd?.();
    };
  }

  /** @param {PointerEvent} event */
  #startDrawing(event) {
    if (event.button !== 0) return;
    const outline = createElement("div", { className: "region" });
    /** @type {Rect | null} */
    let rect = null;
    const updateOutline = (start, current) => {
      rect = {
        x: Math.min(start.x, current.x),
        y: Math.min(start.y, current.y),
        width: roundCoordinate(Math.abs(current.x - start.x)),
        height: roundCoordinate(Math.abs(current.y - start.y)),
      };
      setRect(outline, rect);
      this.#element.append(outline);
    };
    this.#startDrag(event, updateOutline, () => {
      outline.remove();
      if (rect && Math.min(rect.width, rect.height) >= MIN_SIZE) this.#callbacks.onAdd(rect);
    });
  }
}
