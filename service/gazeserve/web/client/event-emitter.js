// The event dispatch behind each class's `on` method.

/** A registry of event listeners. An exception in one listener affects neither the emitter nor other listeners. */
export class EventEmitter {
  #target = new EventTarget();

  /**
   * @param {string} type
   * @param {(detail: any) => void} listener
   */
  on(type, listener) {
    const handleEvent = (/** @type {Event} */ event) => listener(/** @type {CustomEvent} */ (event).detail);
    this.#target.addEventListener(type, handleEvent);
    return () => this.#target.removeEventListener(type, handleEvent);
  }

  /**
   * @param {string} type
   * @param {object} detail
   */
  emit(type, detail) {
    this.#target.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
