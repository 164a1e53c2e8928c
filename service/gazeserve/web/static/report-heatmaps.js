// The report's heat maps: one for the screen, or one for each slide of a playlist, over its image.

import { runAction } from "./actions.js";
import { loadImageUrl, setImage } from "./artwork.js";
import { createElement, createRegionBox, downloadFile, getElement } from "./dom.js";
import { showError } from "./errors.js";
import { drawHeatmap } from "./heatmap.js";
import { computeAspectRatio, getInstallationPath } from "./installation.js";
import { isOnScreen } from "./math.js";
import { renderHeatmapPng } from "./report-image.js";
import { state } from "./state.js";

/** @typedef {{title: string, heatMs: number[][], regions: any[]}} HeatmapView */

const container = getElement("report-heatmaps");
/** The installation that the figures were created for. Polls reuse them, so that a focused button stays focused. */
let renderedInstallation = null;

/**
 * Return what the heat map of `slide` shows. Unless the report has several slides, that is all gaze.
 * @param {any} report
 * @param {any} [slide]
 * @returns {HeatmapView}
 */
function selectView(report, slide) {
  const isPlaylist = Boolean(slide) && report.slides.length > 1;
  return {
    title: isPlaylist ? `${report.installation} – ${slide.name}` : report.installation,
    heatMs: isPlaylist ? (report.slide_heat_ms[slide.id] ?? [[0]]) : report.heat_ms,
    regions: report.regions.filter(
      (region) => region.current && isOnScreen(region) && (!region.slide || region.slide === slide?.id),
    ),
  };
}

/** @param {any} [slide] */
function createFigure(slide) {
  const image = createElement("img", { className: "background-image", alt: "", hidden: true });
  const pendingImage = loadImageUrl(getInstallationPath(), slide).then((url) => setImage(image, url), showError);
  const screen = createElement(
    "div",
    { className: "screen", role: "img", ariaLabel: `Heat map of ${slide?.name ?? "the screen"}` },
    image,
    createElement("canvas"),
    createElement("div", { className: "regions" }),
  );
  async function downloadPng() {
    const { report, installation } = state;
    const view = selectView(report, slide);
    await pendingImage;
    const aspectRatio = computeAspectRatio(installation.screen);
    await downloadFile(`${view.title}.png`, renderHeatmapPng(report, view, image, aspectRatio));
  }
  const button = createElement("button", { onclick: () => runAction(button, downloadPng) }, "Download heat map");
  const caption = createElement("figcaption", {}, createElement("bdi", {}, slide?.name ?? "Where they looked"), button);
  return createElement("figure", {}, caption, screen);
}

/** @param {any} report The JSON response of the attention route, for the open installation. */
export function renderHeatmaps(report) {
  const slides = state.installation.slides.length > 0 ? state.installation.slides : [undefined];
  if (renderedInstallation !== state.installation) container.replaceChildren(...slides.map(createFigure));
  renderedInstallation = state.installation;
  for (const [index, figure] of [...container.children].entries()) {
    const { heatMs, regions } = selectView(report, slides[index]);
    drawHeatmap(figure.querySelector("canvas"), heatMs);
    figure.querySelector(".regions").replaceChildren(...regions.map(createRegionBox));
  }
}
