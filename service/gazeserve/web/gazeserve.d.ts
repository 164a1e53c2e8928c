// Type declarations of gazeserve.js. Fields in snake_case belong to the service's API, which /docs describes.

/** Normalized screen coordinates: (0, 0) is the screen's top left corner, (1, 1) its bottom right. */
export interface ScreenPoint {
  x: number;
  y: number;
}

/** CSS pixels from the viewport's top left corner, as in a MouseEvent. */
export interface ClientPoint {
  clientX: number;
  clientY: number;
}

/** Adds CSS pixels from the document's top left corner. */
export interface PagePoint extends ClientPoint {
  pageX: number;
  pageY: number;
}

/** Never clamped: the viewer may look outside the window, or the screen. */
export interface Point extends ScreenPoint, PagePoint {
  on_screen: boolean;
  x_px?: number;
  y_px?: number;
}

export interface Screen {
  width_mm?: number | null;
  height_mm?: number | null;
  width_px?: number | null;
  height_px?: number | null;
  camera_x_mm?: number | null;
  camera_y_mm?: number | null;
  camera_z_mm?: number;
  camera_fov_deg?: number | null;
  camera_tilt_deg?: number;
  camera_rotation_deg?: 0 | 90 | 180 | 270;
}

export type Status = "ok" | "no_face" | "eyes_closed" | "eyes_hidden" | "too_far" | "too_dark";
export type Hint = "too_far" | "too_dark" | "off_centre" | "glare" | "blur" | "upside_down" | "camera_changed";

export interface Face {
  status: Status;
  visitor: number;
  box: { x_px: number; y_px: number; width_px: number; height_px: number };
  head: { yaw_deg: number; pitch_deg: number; roll_deg: number; distance_mm: number };
  gaze: { yaw_deg: number; pitch_deg: number; uncertainty_deg: number } | null;
  point: Point | null;
  smoothed: Point | null;
  region: string | null;
  /** Whether the face has shown that it is a person rather than a poster. */
  live: boolean;
  /** Whether the point uses a correction fitted to this visitor. */
  calibrated: boolean;
  hints: Hint[];
}

/** The result of one frame. `status`, `visitor` and the points are the primary viewer's. */
export interface Gaze {
  type: "gaze";
  frame: number;
  dropped: number;
  /** Unix time, on the page's monotonic clock. */
  capture_ms: number;
  status: Status;
  visitor: number | null;
  point: Point | null;
  smoothed: Point | null;
  calibrated: boolean;
  profiled: boolean;
  enhanced: boolean;
  screen_assumed: boolean;
  samples: number | null;
  model: string;
  hints: Hint[];
  faces: Face[];
  /** The frame as it was sent: the part that `crop` names, or all of it. */
  jpeg: Uint8Array;
  /** Null if the whole frame was sent, as it always is during `look` and with the option `crop: false`. */
  crop: FrameCrop | null;
  /** During `look`, the target's position when the frame was captured. Otherwise null. */
  target: ScreenPoint | null;
}

/** A rectangle in the pixels of the camera's frame, and the factor by which its image is downscaled. */
export interface FrameCrop {
  x_px: number;
  y_px: number;
  width_px: number;
  height_px: number;
  frame_width_px: number;
  frame_height_px: number;
  downscale: 1 | 2 | 4;
}

export interface VisitorEntered {
  type: "visitor_entered";
  visitor: number;
  capture_ms: number;
}

export interface VisitorLeft {
  type: "visitor_left";
  visitor: number;
  capture_ms: number;
  duration_ms: number;
}

export interface Fixation {
  type: "fixation";
  visitor: number;
  start_ms: number;
  duration_ms: number;
  point: Point;
  block: number;
  block_confidence: number | null;
}

export interface Dwell {
  type: "dwell";
  visitor: number;
  region: string;
  phase: "start" | "end";
  start_ms: number;
  duration_ms: number;
}

/** `lost` means that the browser ended the camera's track. The tracker reopens the device when it is available. */
export interface CameraChanged {
  type: "camera";
  state: "ok" | "frozen" | "stalled" | "lost";
}

/** The stream continues, unless the state `ended` follows. */
export interface StreamError {
  type: "error";
  frame: number | null;
  status: number;
  detail: string;
}

export type State = "idle" | "connecting" | "live" | "reconnecting" | "ended";

export interface Events {
  gaze: Gaze;
  visitor_entered: VisitorEntered;
  visitor_left: VisitorLeft;
  fixation: Fixation;
  dwell: Dwell;
  camera: CameraChanged;
  calibrated: { type: "calibrated"; visitor: number };
  error: StreamError;
  session: Session;
  state: { state: State; error: GazeError | null };
}

/** The whole object is the export that `PUT …/calibration` restores. */
export interface Calibration {
  /** The leave-one-out cross-validation error over the targets. Null with one target. */
  error_mm: number | null;
  /** The error relative to guessing on this screen. Null in an export of version 0.1.0. */
  quality: "good" | "fair" | "poor" | null;
  samples: number;
  targets: (ScreenPoint & { samples: number; accuracy_mm: number; precision_mm: number })[];
  repeat: ScreenPoint[];
  /** The screen that it was fitted for, always with millimeters. */
  layout: Screen;
  [parameter: string]: unknown;
}

export interface NewSession {
  screen?: Screen;
  mirrored?: boolean;
  mode?: "personal" | "walk_up";
  installation?: string;
  model?: string;
  ttl_s?: number;
}

export interface Session {
  id: string;
  expires_in_s: number;
  link_id: string | null;
  model: string;
  mode: "personal" | "walk_up";
  mirrored: boolean;
  installation: string | null;
  screen: Screen;
  screen_assumed: boolean;
  profiled: boolean;
  samples: number;
  calibration: Calibration | null;
  calibration_stale: boolean;
  /** A tracker sets it to the screen's orientation and the camera's label. */
  camera_id: string | null;
}

/** Its `message` can be shown to a person. */
export class GazeError extends Error {
  constructor(code: GazeError["code"], message: string, status?: number | null);
  code:
    | "insecure"
    | "camera_denied"
    | "camera_missing"
    | "camera_busy"
    | "unreachable"
    | "network_denied"
    | "refused"
    | "unreadable"
    | "ended";
  /** The HTTP status, if the service `refused`. */
  status: number | null;
  /** The last frame's status, if the eyes were `unreadable`. */
  gazeStatus: Status | undefined;
}

/** Converts normalized screen coordinates to client and page coordinates. */
export function toPage(point: ScreenPoint): PagePoint;

/** Converts client coordinates to normalized screen coordinates. */
export function toScreen(point: ClientPoint): ScreenPoint;

/** Returns this screen's size in device pixels and, given `diagonalMm`, in millimeters. */
export function describeScreen(diagonalMm?: number): Screen;

export type Method = "GET" | "POST" | "PUT" | "PATCH" | "DELETE";

export interface ServiceOptions {
  /** The service's base URL. Default: the directory that this module was loaded from. Required in Node.js. */
  url?: string | URL;
  /** The API key, for a backend or an operator's page. Never put it in a public page. */
  key?: string;
  /** The retry timeout: how long a call is retried while the service is unreachable or busy. Default: 30,000. */
  patienceMs?: number;
}

export interface CallOptions {
  /** Aborts the request and its retries. */
  signal?: AbortSignal;
  /** Additional request headers, such as `If-Match`. */
  headers?: Record<string, string>;
}

/** An HTTP client that retries with exponential backoff. It runs in browsers and in Node.js. */
export class Service {
  /** Throws a TypeError unless `url` is an HTTP or HTTPS URL. */
  constructor(options?: ServiceOptions);
  readonly url: string;
  patienceMs: number;
  /**
   * Sends a request, or rejects with a `GazeError`. A Blob, ArrayBuffer or typed array (such as a Buffer) is sent
   * as bytes, and any other `body` as JSON. Resolves to parsed JSON, to null for a 204, and otherwise to a Blob.
   */
  call<Result = any>(method: Method, path: string, body?: object, options?: CallOptions): Promise<Result>;
}

export interface TrackerOptions {
  service?: Service;
  /** The id of a session that your backend created. */
  sessionId?: string;
  /** Without `sessionId`, the session to create. Its screen defaults to `describeScreen()`. */
  session?: NewSession;
  /** The element that plays the camera's stream. */
  video?: HTMLVideoElement;
  /** Default: the front camera, at the size nearest 1280x720. */
  camera?: MediaTrackConstraints;
  query?: { max_faces?: number; enhance?: "auto" | "on" | "off" };
  /** Default: 30. */
  maxFps?: number;
  /** The JPEG quality, 0 to 1. Default: 0.85. */
  quality?: number;
  /** Whether to send most frames only in the part that contains the tracked faces. Default: true. */
  crop?: boolean;
}

export interface LookOptions {
  /** The number of readable frames to collect. Default: 10. */
  frames?: number;
  /** The delay before frames are collected, in which the viewer fixates the target. Default: 800. */
  settleMs?: number;
  /** How long frames may be unreadable. Default: 8,000, or 3,000 for each attempt at a target of `calibrate`. */
  timeoutMs?: number;
  signal?: AbortSignal;
}

export interface CalibrateOptions extends LookOptions {
  /** Draws the target, and is awaited. Outlier targets are shown a second time. */
  show(position: ClientPoint, index: number, count: number): unknown;
  /** Default: 9. */
  count?: 1 | 5 | 9 | 13;
  /** Adds samples to the current calibration instead of replacing it. */
  refine?: boolean;
  /** Called for a target that was unreadable at `position`, after one more attempt nearer the viewport's center. */
  onUnreadable?(target: { position: ClientPoint; status: Status; outcome: "moved" | "skipped" }): void;
}

/** Streams a camera to the service, and emits gaze points in page coordinates. Browsers only. */
export class Tracker {
  constructor(options?: TrackerOptions);
  readonly state: State;
  /** Updated, with a `session` event, by `call` and whenever the results' `calibrated` flag changes. */
  readonly session: Session | null;
  /** The `state` of the latest `camera` event. */
  readonly cameraState: CameraChanged["state"];
  /**
   * A moving cue's position, sent with each frame unless null. A viewer who follows the cue is calibrated.
   * A function receives the frame's capture time, on the clock of `performance.now()`.
   */
  cue: ClientPoint | null | ((captureMs: number) => ClientPoint | null);
  readonly service: Service;
  readonly video: HTMLVideoElement;
  /** Adds an event listener. Returns a function that removes the listener. */
  on<Type extends keyof Events>(type: Type, listener: (event: Events[Type]) => void): () => void;
  /** Opens the camera, the session and the stream. */
  start(): Promise<this>;
  /** Closes the stream and releases the camera. The tracker cannot restart. The session is not deleted. */
  stop(): void;
  /** Shows targets across the viewport, and fits. The previous calibration applies until a fit succeeds. */
  calibrate(options: CalibrateOptions): Promise<Calibration>;
  /** Collects results while the viewer fixates `position`, one call at a time. `keep` stores them as samples. */
  look(position: ClientPoint, options?: LookOptions & { keep?: boolean }): Promise<Gaze[]>;
  /** Sends whole frames instead of crops, until the returned function is called. */
  requireWholeFrames(): () => void;
  /** As `Service.call`, with `path` relative to this session's URL. */
  call<Result = any>(method: Method, path?: string, body?: object, options?: CallOptions): Promise<Result>;
}

export interface SelectorOptions {
  /** How long the gaze must be on a target, unambiguously, to select it. Default: 1,000. */
  dwellMs?: number;
  /** The posterior probability from which a target is unambiguous: above 0.5 and below 1. Default: 0.8. */
  minProbability?: number;
}

/** One gaze result and the current layout. All lengths have one unit, such as millimeters. */
export interface SelectorFrame<Id> {
  timeMs: number;
  /** Null without a gaze point. */
  point: { x: number; y: number } | null;
  /** The viewer's mean distance between measured and true points. */
  meanError: number;
  screenSize: { width: number; height: number };
  targets: { id: Id; x: number; y: number; width: number; height: number }[];
}

export type TargetEventType = "enter" | "progress" | "select" | "leave";

export interface SelectorEvent<Id> {
  type: TargetEventType;
  id: Id;
  /** The completed fraction of `dwellMs`. It is 0 for `enter` and `leave`. */
  progress: number;
}

/** The selection logic of `GazeTargets`, without the DOM. It runs in browsers and in Node.js. */
export class DwellSelector<Id> {
  /** Throws a RangeError for an option outside its range. */
  constructor(options?: SelectorOptions);
  /** Processes one frame, and returns its events in order. */
  update(frame: SelectorFrame<Id>): SelectorEvent<Id>[];
  /** Ends the active dwell, and returns its `leave` event. */
  cancelDwell(): SelectorEvent<Id>[];
  /** As `cancelDwell`, and allows the last selection to be repeated. Call it for a new viewer. */
  reset(): SelectorEvent<Id>[];
}

export interface GazeTargetsOptions extends SelectorOptions {
  /** The viewer's mean error. Default: the calibration's `error_mm`, or 9 degrees if that is unknown. */
  errorMm?: number;
}

/** Results, with their frames, from while the viewer presumably looked at `target`. */
export interface LabeledFixation {
  target: ScreenPoint;
  gazes: Gaze[];
}

export interface TargetEvent {
  type: TargetEventType;
  element: Element;
  /** The completed fraction of `dwellMs`. It is 0 for `enter` and `leave`. */
  progress: number;
  /** For `select`, the last frames of the dwell, labeled with the element's center. Otherwise null. */
  fixation: LabeledFixation | null;
}

/** Lets the primary viewer select DOM elements by looking at them. */
export class GazeTargets {
  /** `elements` is a CSS selector or a collection. It is evaluated and measured at every frame. */
  constructor(tracker: Tracker, elements: string | Iterable<Element>, options?: GazeTargetsOptions);
  /** Adds an event listener. Returns a function that removes the listener. */
  on(type: TargetEventType, listener: (event: TargetEvent) => void): () => void;
  /** Emits `leave` for the active target, and detaches from the tracker. */
  stop(): void;
}

export interface ImplicitCalibratorOptions {
  /** Clicks and taps within it become samples. Default: the document. Null for none. */
  root?: EventTarget | null;
  /** The number of clicks, taps and confirmed selections between fits. Default: 3. */
  refitInterval?: number;
}

export interface ImplicitCalibratorEvents {
  calibrated: Calibration;
  /** A failed upload or a rejected fit. The previous calibration still applies. */
  error: GazeError;
}

/** Turns clicks, taps and confirmed selections into calibration samples, and refits. */
export class ImplicitCalibrator {
  constructor(tracker: Tracker, options?: ImplicitCalibratorOptions);
  /** Adds an event listener. Returns a function that removes the listener. */
  on<Type extends keyof ImplicitCalibratorEvents>(
    type: Type,
    listener: (event: ImplicitCalibratorEvents[Type]) => void,
  ): () => void;
  /** Turns a `select` event into samples. Call it once the viewer has confirmed the selection. */
  confirm(selection: TargetEvent): Promise<void>;
  /** Removes its listeners, and drops the frames that it holds. */
  stop(): void;
}
