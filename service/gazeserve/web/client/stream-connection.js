// The WebSocket protocol of `/v1/stream`.

import { GazeError } from "./errors.js";

/** @import * as api from "../gazeserve.js" */

const MAX_FRAMES_IN_FLIGHT = 2; // one is analyzed while the next is in transit
const PING_INTERVAL_MS = 2000;
const MAX_MISSED_PINGS = 3;
export const CLOSE_NORMAL = 1000;
const CLOSE_RECONNECTING = 4000; // not a normal closure, so the service keeps the visitors for the next connection
const CLOSE_CODE_OFFSET = 4000; // the service closes with this plus an HTTP status
const FATAL_CLOSE_CODES = [4401, 4403, 4404, 4409, 4422];

/**
 * @typedef {object} ActiveTarget The target that `Tracker.look` is collecting results for.
 * @property {api.ClientPoint} position
 * @property {boolean} keep Whether its frames become calibration samples.
 * @property {number} startMs Frames captured earlier precede the viewer's fixation, and are ignored.
 * @property {(gaze: api.Gaze) => void} onGaze
 */
/**
 * @typedef {object} SentFrame
 * @property {Uint8Array<ArrayBuffer>} jpeg
 * @property {api.FrameCrop | null} crop The part of the camera's frame that `jpeg` shows.
 * @property {ActiveTarget | null} activeTarget
 * @property {api.ScreenPoint | null} target The position of `activeTarget` on the screen, at capture time.
 */

/** One WebSocket to `/v1/stream`, with a heartbeat and backpressure. It never reconnects. */
export class StreamConnection {
  #socket;
  #pingTimer;
  #onMessage;
  #onDisconnect;
  #missedPingCount = 0;
  #nextFrameIndex = 0;
  #lastErrorDetail = "The service closed the stream.";
  /** @type {Map<number, SentFrame>} */
  #framesInFlight = new Map();
  /** @type {api.FrameCrop | null} */
  #requestedCrop = null;
  #needsWholeFrame = false;

  /**
   * @param {string} url
   * @param {object} handlers
   * @param {(message: any, frame?: SentFrame) => void} handlers.onMessage `frame` is the one that it responds to.
   * @param {(fatalError: GazeError | null) => void} handlers.onDisconnect With null, reconnecting may succeed.
   */
  constructor(url, { onMessage, onDisconnect }) {
    this.#onMessage = onMessage;
    this.#onDisconnect = onDisconnect;
    this.#socket = new WebSocket(url);
    this.#socket.onmessage = ({ data }) => this.#handleMessage(JSON.parse(data));
    this.#socket.onclose = ({ code }) => this.#handleDisconnect(code);
    this.#pingTimer = setInterval(() => this.#sendPing(), PING_INTERVAL_MS);
  }

  get canSend() {
    return this.#socket.readyState === WebSocket.OPEN && this.#framesInFlight.size < MAX_FRAMES_IN_FLIGHT;
  }

  /**
   * Return the crop that the service requests for the next frame of `video`, or null for the whole frame.
   * @param {HTMLVideoElement} video
   */
  getNextCrop({ videoWidth, videoHeight }) {
    const crop = this.#needsWholeFrame ? null : this.#requestedCrop;
    return crop?.frame_width_px === videoWidth && crop.frame_height_px === videoHeight ? crop : null;
  }

  /** @param {SentFrame["activeTarget"]} activeTarget */
  hasFrameInFlight(activeTarget) {
    return [...this.#framesInFlight.values()].some((frame) => frame.activeTarget === activeTarget);
  }

  /**
   * @param {SentFrame} frame
   * @param {number} captureMs Unix time.
   * @param {api.ScreenPoint} [cue]
   */
  sendFrame(frame, captureMs, cue) {
    const target = frame.activeTarget?.keep ? frame.target : undefined;
    const crop = frame.crop ?? undefined;
    this.#socket.send(JSON.stringify({ type: "frame", capture_ms: captureMs, target, cue, crop }));
    this.#socket.send(frame.jpeg);
    this.#needsWholeFrame = false;
    this.#framesInFlight.set(this.#nextFrameIndex++, frame);
  }

  /** @param {number} code */
  close(code) {
    clearInterval(this.#pingTimer);
    this.#socket.onmessage = null;
    this.#socket.onclose = null;
    this.#socket.close(code);
  }

  #sendPing() {
    this.#missedPingCount++;
    if (this.#missedPingCount > MAX_MISSED_PINGS) this.#handleDisconnect(CLOSE_RECONNECTING);
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type: "ping" }));
  }

  /** @param {any} message */
  #handleMessage(message) {
    this.#missedPingCount = 0;
    if (message.type === "error") this.#lastErrorDetail = message.detail;
    const frameIndex = message.frame ?? message.rejected_frame;
    const frame = this.#framesInFlight.get(frameIndex);
    if (frame) {
      // A response also acknowledges the earlier frames, which the service has dropped.
      for (const index of this.#framesInFlight.keys()) if (index <= frameIndex) this.#framesInFlight.delete(index);
    }
    if (message.type === "crop") {
      this.#requestedCrop = message.crop;
      this.#needsWholeFrame ||= message.whole_frame;
    } else {
      this.#onMessage(message, frame);
    }
  }

  /** @param {number} code */
  #handleDisconnect(code) {
    this.close(CLOSE_RECONNECTING);
    const isFatal = FATAL_CLOSE_CODES.includes(code);
    this.#onDisconnect(isFatal ? new GazeError("refused", this.#lastErrorDetail, code - CLOSE_CODE_OFFSET) : null);
  }
}
