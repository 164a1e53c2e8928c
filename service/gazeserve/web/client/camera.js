// Opens a camera, and encodes its frames.

import { GazeError } from "./errors.js";

/** @import * as api from "../gazeserve.js" */

const DEFAULT_CAMERA_CONSTRAINTS = { width: 1280, height: 720, facingMode: "user" };

/**
 * Open a camera, or throw a `GazeError` whose message a visitor can act on.
 * @param {MediaTrackConstraints} constraints
 */
export async function openCameraStream(constraints) {
  if (!isSecureContext) throw new GazeError("insecure", "A browser allows the camera only over HTTPS or on localhost.");
  try {
    return await navigator.mediaDevices.getUserMedia({ video: { ...DEFAULT_CAMERA_CONSTRAINTS, ...constraints } });
  } catch (error) {
    switch (/** @type {DOMException} */ (error).name) {
      case "NotAllowedError":
        throw new GazeError(
          "camera_denied",
          "The camera is blocked. Allow it for this site in the browser's address bar.",
        );
      case "NotFoundError":
        throw new GazeError("camera_missing", "No camera was found. Plug one in, or switch it on.");
      case "OverconstrainedError":
        throw new GazeError("camera_missing", "The chosen camera was not found. Plug it in, or choose another.");
      default:
        throw new GazeError("camera_busy", "The camera would not start. Close other programs that use it.");
    }
  }
}

/**
 * Encode the current video frame as JPEG. This avoids `toBlob`, which Chromium schedules in idle time, so that it takes
 * a second on a page that animates.
 * @param {HTMLVideoElement} video
 * @param {HTMLCanvasElement} canvas Reused between frames.
 * @param {number} quality 0 to 1.
 * @param {api.FrameCrop | null} crop Null for the whole frame.
 */
export function encodeJpeg(video, canvas, quality, crop) {
  const { x_px = 0, y_px = 0, width_px = video.videoWidth, height_px = video.videoHeight, downscale = 1 } = crop ?? {};
  const width = width_px / downscale;
  const height = height_px / downscale;
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d", { alpha: false }));
  context.imageSmoothingQuality = "medium"; // the default skips pixels at a downscale of 4
  context.drawImage(video, x_px, y_px, width_px, height_px, 0, 0, width, height);
  const [, base64] = canvas.toDataURL("image/jpeg", quality).split(",");
  const binaryString = atob(base64);
  return new Uint8Array(binaryString.length).map((_, index) => binaryString.charCodeAt(index));
}
