// Renders the heat map over the artwork as a PNG. The browser's fonts draw the names, so any script works.

import { createElement } from "./dom.js";
import { formatDateRange, formatDuration } from "./format.js";
import { drawHeatmap } from "./heatmap.js";

const SCREEN_SIZE_PX = 1600; // the longer side
const MIN_SCREEN_SIZE_PX = 600;
const MARGIN_PX = 40;
const HEADER_HEIGHT_PX = 130;
const LABEL_HEIGHT_PX = 38;
const LABEL_PADDING_PX = 10;
const ACCENT_COLOR = "#0b6b63";

/**
 * @param {OffscreenCanvasRenderingContext2D} context
 * @param {any} region An element of the report's `regions`.
 * @param {{width: number, height: number}} screen In pixels.
 */
function drawRegion(context, region, screen) {
  const left = region.x * screen.width;
  const top = region.y * screen.height;
  const width = region.width * screen.width;
  const label = `\u2068${region.name}\u2069 · ${formatDuration(region.dwell_ms)}`; // isolates a right-to-left name
  const labelWidth = Math.min(context.measureText(label).width, width - 2 * LABEL_PADDING_PX);
  context.strokeRect(left, top, width, region.height * screen.height);
  context.fillStyle = ACCENT_COLOR;
  context.fillRect(left, top, labelWidth + 2 * LABEL_PADDING_PX, LABEL_HEIGHT_PX);
  context.fillStyle = "white";
  context.fillText(label, left + LABEL_PADDING_PX, top + LABEL_HEIGHT_PX / 2, labelWidth);
}

/**
 * @param {any} report The JSON response of the attention route.
 * @param {import("./report-heatmaps.js").HeatmapView} view
 * @param {HTMLImageElement} artwork Omitted if it is hidden.
 * @param {number} aspectRatio The screen's.
 */
export async function renderHeatmapPng(report, { title, heatMs, regions }, artwork, aspectRatio) {
  const width = SCREEN_SIZE_PX * Math.min(aspectRatio, 1);
  const height = width / aspectRatio;
  const textWidth = Math.max(width, MIN_SCREEN_SIZE_PX);
  const canvas = new OffscreenCanvas(textWidth + 2 * MARGIN_PX, height + HEADER_HEIGHT_PX + MARGIN_PX);
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  Object.assign(context, { fillStyle: "black", font: "bold 40px system-ui", textBaseline: "middle" });
  context.fillText(title, MARGIN_PX, 0.35 * HEADER_HEIGHT_PX, textWidth);
  context.font = "24px system-ui";
  const caption = `${formatDateRange(report)} · Visitors: ${report.visitors.toLocaleString()} · Darker is longer`;
  context.fillText(caption, MARGIN_PX, 0.75 * HEADER_HEIGHT_PX, textWidth);

  context.translate(MARGIN_PX, HEADER_HEIGHT_PX);
  if (!artwork.hidden) {
    await artwork.decode();
    const scale = Math.min(width / artwork.naturalWidth, height / artwork.naturalHeight); // as object-fit: contain
    const imageWidth = scale * artwork.naturalWidth;
    const imageHeight = scale * artwork.naturalHeight;
    context.drawImage(artwork, (width - imageWidth) / 2, (height - imageHeight) / 2, imageWidth, imageHeight);
  }
  const heatmap = createElement("canvas");
  drawHeatmap(heatmap, heatMs);
  context.drawImage(heatmap, 0, 0, width, height);
  context.strokeRect(0, 0, width, height);
  Object.assign(context, { strokeStyle: ACCENT_COLOR, lineWidth: 3 });
  for (const region of regions) drawRegion(context, region, { width, height });
  return canvas.convertToBlob();
}
