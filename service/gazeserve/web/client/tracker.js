// The tracker: streams a camera in one session, and emits the results.

import { combineSignals, computeBackoffMs } from "./backoff.js";
import { runCalibration } from "./calibration.js";
import { encodeJpeg, openCameraStream } from "./camera.js";
import { GazeError } from "./errors.js";
import { EventEmitter } from "./event-emitter.js";
import { describeScreen, toPage, toScreen } from "./screen-geometry.js";
import { Service } from "./service.js";
import { CLOSE_NORMAL, StreamConnection } from "./stream-connection.js";

/** @import * as api from "../gazeserve.js" */
/** @import { ActiveTarget, SentFrame } from "./stream-connection.js" */

const LOOK_TIMEOUT_MS = 8000;
const IN_FLIGHT_POLL_INTERVAL_MS = 10;
const MAX_CAMERA_ID_LENGTH = 200;

/**
 * Add client and page coordinates to every point of a stream message, in place.
 * @param {any} message
 */
function addPageCoordinates(message) {
  for (const { point, smoothed } of [message, ...(message.faces ?? [])]) {
    if (point) Object.assign(point, toPage(point));
    if (smoothed) Object.assign(smoothed, toPage(smoothed));
  }
}

/** @implements {api.Tracker} */
export class Tracker {
  /** @type {api.State} */
  state = "idle";
  /** @type {api.Session | null} */
  session = null;
  /** @type {api.CameraChanged["state"]} */
  cameraState = "ok";
  /** @type {api.Tracker["cue"]} */
  cue = null;
  #options;
  #events = new EventEmitter();
  #stopController = new AbortController();
  #canvas = document.createElement("canvas");
  /** @type {StreamConnection | null} */
  #connection = null;
  #connectionFailureCount = 0;
  /** @type {ActiveTarget | null} */
  #activeTarget = null;
  #wholeFrameRequests = new Set();
  #nextFrameMs = 0;
  #cameraLabel = "";
  /** @type {string | null} */
  #reportedCameraId = null;
  /** @type {boolean | null} The `calibrated` flag of the latest result. */
  #wasCalibrated = null;
  #sessionVersion = 0;

  /** @param {api.TrackerOptions} [options] */
  constructor(options = {}) {
    this.#options = { maxFps: 30, quality: 0.85, ...options };
    this.service = options.service ?? new Service();
    this.video = options.video ?? document.createElement("video");
    this.video.muted = true;
    this.video.playsInline = true;
  }

  /** @type {api.Tracker["on"]} */
  on(type, listener) {
    return this.#events.on(type, listener);
  }

  async start() {
    if (this.state !== "idle") {
      throw new GazeError("ended", `start() requires the state "idle", got "${this.state}". Create a new Tracker.`);
    }
    this.#setState("connecting");
    try {
      await this.#openCamera();
      this.session = await this.#openSession();
      await this.#reportCamera();
      this.#stopController.signal.throwIfAborted();
    } catch (error) {
      this.stop(error);
      throw this.#stopController.signal.reason; // `error`, unless an earlier `stop` caused it
    }
    // A report that fails in an outage is repeated when the stream is live again.
    const updateCamera = () => this.#reportCamera().catch(() => {});
    this.on("state", ({ state }) => state === "live" && updateCamera());
    screen.orientation.addEventListener("change", updateCamera, { signal: this.#stopController.signal });
    this.#connect();
    return this;
  }

  /** @param {unknown} [error] The cause, which pending calls reject with and the `state` event reports. */
  stop(error = null) {
    if (this.state === "ended") return;
    this.#stopController.abort(error ?? new GazeError("ended", "The tracker has stopped."));
    this.#connection?.close(CLOSE_NORMAL);
    const cameraStream = /** @type {MediaStream | null} */ (this.video.srcObject);
    for (const track of cameraStream?.getTracks() ?? []) track.stop();
    this.video.srcObject = null;
    this.#setState("ended", error);
  }

  /** @type {api.Tracker["call"]} */
  async call(method, path = "", body, options) {
    const result = await this.service.call(method, `/v1/sessions/${this.#getSessionId()}${path}`, body, options);
    if (path === "" && method !== "DELETE") this.#setSession(result);
    if (path === "/calibration" && this.session) {
      this.#setSession({ ...this.session, calibration: result, calibration_stale: false });
    }
    return result;
  }

  /** @type {api.Tracker["requireWholeFrames"]} */
  requireWholeFrames() {
    const request = Symbol();
    this.#wholeFrameRequests.add(request);
    return () => void this.#wholeFrameRequests.delete(request);
  }

  /** @type {api.Tracker["look"]} */
  async look(position, { keep = false, frames = 10, settleMs = 800, timeoutMs = LOOK_TIMEOUT_MS, signal } = {}) {
    const abortSignal = combineSignals(this.#stopController.signal, signal);
    abortSignal.throwIfAborted();
    const { promise, resolve, reject } = Promise.withResolvers();
    /** @type {api.Gaze[]} */
    const readable = [];
    /** @type {number[]} */
    const unreadableTimesMs = [];

    /** @param {api.Gaze} gaze */
    function collectGaze(gaze) {
      if (gaze.status === "ok") {
        readable.push(gaze);
        if (readable.length >= frames) resolve(readable);
        return;
      }
      unreadableTimesMs.push(gaze.capture_ms);
      if (unreadableTimesMs.length >= frames && gaze.capture_ms - unreadableTimesMs[0] >= timeoutMs) {
        const error = new GazeError("unreadable", `The viewer's eyes could not be read (${gaze.status}).`);
        reject(Object.assign(error, { gazeStatus: gaze.status }));
      }
    }

    const activeTarget = { position, keep, startMs: performance.now() + settleMs, onGaze: collectGaze };
    this.#activeTarget = activeTarget;
    abortSignal.onabort = () => reject(abortSignal.reason);
    try {
      await promise;
    } finally {
      abortSignal.onabort = null;
      if (this.#activeTarget === activeTarget) this.#activeTarget = null;
    }
    // A sample that is still in flight would otherwise be stored after the fit, or after the samples are deleted.
    while (keep && this.state === "live" && !abortSignal.aborted && this.#connection?.hasFrameInFlight(activeTarget)) {
      await new Promise((resume) => setTimeout(resume, IN_FLIGHT_POLL_INTERVAL_MS));
    }
    return readable;
  }

  /** @type {api.Tracker["calibrate"]} */
  async calibrate(options) {
    return runCalibration(this, { ...options, signal: combineSignals(this.#stopController.signal, options.signal) });
  }

  /** @param {api.Session} session */
  #setSession(session) {
    this.#sessionVersion++;
    this.session = session;
    this.#events.emit("session", session);
  }

  /** Fetch the session after another party has changed its calibration. The stream reports any lasting failure. */
  async #refreshSession() {
    const version = ++this.#sessionVersion;
    const { signal } = this.#stopController;
    const path = `/v1/sessions/${this.#getSessionId()}`;
    const session = await this.service.call("GET", path, undefined, { signal }).catch(() => null);
    if (session && version === this.#sessionVersion) this.#setSession(session);
  }

  /** Tell the service which camera streams, in which screen orientation. A calibration holds for no other. */
  async #reportCamera() {
    const camera_id = `${screen.orientation.angle} deg: ${this.#cameraLabel}`.slice(0, MAX_CAMERA_ID_LENGTH);
    if (camera_id === this.#reportedCameraId) return;
    this.#reportedCameraId = camera_id;
    try {
      await this.call("PATCH", "", { camera_id }, { signal: this.#stopController.signal });
    } catch (error) {
      this.#reportedCameraId = null;
      throw error;
    }
  }

  /** @param {api.CameraChanged["state"]} state */
  #setCameraState(state) {
    this.cameraState = state;
    this.#events.emit("camera", { type: "camera", state });
  }

  /**
   * @param {api.State} state
   * @param {unknown} [error]
   */
  #setState(state, error = null) {
    if (this.state === state) return;
    this.state = state;
    this.#events.emit("state", { state, error });
  }

  #getSessionId() {
    if (!this.session) throw new TypeError("The tracker has no session. Await start() first.");
    return this.session.id;
  }

  /** Fetch the session of `options.sessionId`, or create one from `options.session`. */
  #openSession() {
    const { sessionId, session } = this.#options;
    const options = { signal: this.#stopController.signal };
    if (sessionId) return this.service.call("GET", `/v1/sessions/${encodeURIComponent(sessionId)}`, undefined, options);
    const defaults = session?.installation ? {} : { screen: describeScreen() };
    return this.service.call("POST", "/v1/sessions", { ...defaults, ...session }, options);
  }

  /** @param {MediaTrackConstraints} [overrides] Take precedence over `options.camera`. */
  async #openCamera(overrides) {
    const cameraStream = await openCameraStream({ ...this.#options.camera, ...overrides });
    const [track] = cameraStream.getVideoTracks();
    if (this.state === "ended") return track.stop();
    const sameDevice = { deviceId: { exact: track.getSettings().deviceId } }; // the calibration holds for no other
    this.#cameraLabel = track.label; // unlike deviceId, it is the same for every origin and browser profile
    track.onended = () => {
      this.#setCameraState("lost");
      this.#reopenCamera(sameDevice, 0);
    };
    this.video.srcObject = cameraStream;
    await this.video.play();

    /** @type {VideoFrameRequestCallback} */
    const handleFrame = (nowMs, { captureTime = nowMs }) => {
      if (this.video.srcObject !== cameraStream) return;
      this.video.requestVideoFrameCallback(handleFrame);
      this.#sendFrame(captureTime);
    };
    this.video.requestVideoFrameCallback(handleFrame);
  }

  /**
   * @param {MediaTrackConstraints} device
   * @param {number} failureCount
   */
  #reopenCamera(device, failureCount) {
    if (this.state === "ended") return;
    this.#openCamera(device).then(
      () => this.state !== "ended" && this.#setCameraState("ok"),
      () => setTimeout(() => this.#reopenCamera(device, failureCount + 1), computeBackoffMs(failureCount)),
    );
  }

  /**
   * Send the current video frame, unless backpressure or `options.maxFps` drops it.
   * @param {number} captureMs On the clock of `performance.now()`.
   */
  #sendFrame(captureMs) {
    if (!this.#connection?.canSend || captureMs < this.#nextFrameMs) return;
    const intervalMs = 1000 / this.#options.maxFps;
    this.#nextFrameMs = Math.max(this.#nextFrameMs + intervalMs, captureMs + intervalMs / 2);
    const activeTarget = this.#activeTarget && captureMs >= this.#activeTarget.startMs ? this.#activeTarget : null;
    // The frames that `look` returns may be recorded, so they are whole.
    const crop = activeTarget || this.#wholeFrameRequests.size > 0 ? null : this.#connection.getNextCrop(this.video);
    const jpeg = encodeJpeg(this.video, this.#canvas, this.#options.quality, crop);
    const target = activeTarget && toScreen(activeTarget.position);
    const cuePosition = typeof this.cue === "function" ? this.cue(captureMs) : this.cue;
    const cue = cuePosition ? toScreen(cuePosition) : undefined;
    this.#connection.sendFrame({ jpeg, crop, activeTarget, target }, performance.timeOrigin + captureMs, cue);
  }

  #connect() {
    if (this.state === "ended") return;
    const parameters = /** @type {Record<string, any>} */ ({
      ...this.#options.query,
      session_id: this.#getSessionId(),
      crop: this.#options.crop !== false,
    });
    const url = `${this.service.url.replace(/^http/, "ws")}v1/stream?${new URLSearchParams(parameters)}`;
    this.#connection = new StreamConnection(url, {
      onMessage: (message, frame) => this.#handleMessage(message, frame),
      onDisconnect: (fatalError) => this.#handleDisconnect(fatalError),
    });
  }

  /** @param {GazeError | null} fatalError */
  #handleDisconnect(fatalError) {
    if (fatalError) return this.stop(fatalError);
    setTimeout(() => this.#connect(), computeBackoffMs(this.#connectionFailureCount++));
    this.#setState("reconnecting");
  }

  /**
   * @param {any} message
   * @param {SentFrame} [frame]
   */
  #handleMessage(message, frame) {
    addPageCoordinates(message);
    if (message.type === "gaze") {
      if (!frame) return; // already acknowledged by the error of a later frame
      this.#connectionFailureCount = 0;
      if (this.state !== "live") this.cameraState = "ok"; // a new stream reports only changes from "ok"
      this.#setState("live");
      if (this.#wasCalibrated !== null && this.#wasCalibrated !== message.calibrated) this.#refreshSession();
      this.#wasCalibrated = message.calibrated;
      message.jpeg = frame.jpeg;
      message.crop = frame.crop;
      message.target = frame.target;
      if (frame.activeTarget === this.#activeTarget) frame.activeTarget?.onGaze(message);
    }
    if (message.type === "camera") this.cameraState = message.state;
    if (message.type === "calibrated") this.#refreshSession();
    this.#events.emit(message.type, message);
  }
}
