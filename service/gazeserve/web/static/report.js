// The attention report of an installation, polled while its step is shown.

import { bindAction } from "./actions.js";
import { createElement, downloadFile, getElement, setText } from "./dom.js";
import { hideError, showError } from "./errors.js";
import { formatDateRange, formatDuration, formatPercent } from "./format.js";
import { getInstallationPath } from "./installation.js";
import { drawDwellChart, drawVisitorChart } from "./report-charts.js";
import { renderHeatmaps } from "./report-heatmaps.js";
import { state, updateState, watchState } from "./state.js";

const POLL_INTERVAL_MS = 3000;
const POLL_DELAY_PER_PERIOD_MS = 10; // a year by hour is megabytes, so it is polled rarely
const MS_PER_MINUTE = 60_000;
const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

const dateRangeForm = getElement("date-range-form");
/** Incremented when the installation or the query changes. A response to an earlier generation is discarded. */
let generation = 0;
let pollTimer;

/**
 * @param {Record<string, string>} [overrides] Query parameters. An empty one counts as absent.
 * @param {string} [name] Default: that of the open installation.
 */
function fetchReport(overrides, name) {
  const query = new URLSearchParams({
    tz: TIME_ZONE,
    ...Object.fromEntries(new FormData(dateRangeForm)),
    ...overrides,
  });
  return state.service.call("GET", `${getInstallationPath(name)}/attention?${query}`);
}

/**
 * @param {{name: string, current?: boolean}} item
 * @param {number} barFraction
 * @param {(string | Node)[]} cells
 */
function createRow({ name, current = true }, barFraction, cells) {
  const header = createElement("th", { scope: "row" }, createElement("bdi", {}, name));
  if (!current) header.append(createElement("small", {}, "no longer shown"));
  const bar = createElement("i", { className: "bar" });
  bar.style.width = `${100 * (barFraction || 0)}%`;
  header.append(bar);
  return createElement("tr", {}, header, ...cells.map((cell) => createElement("td", {}, cell)));
}

/**
 * @param {any} region An element of the report's `regions`.
 * @param {number} maxDwellMs The dwell time of a full-width bar.
 */
function createRegionRow(region, maxDwellMs) {
  const dwell = createElement("span", {}, formatDuration(region.dwell_ms));
  if (region.dwell_high_ms) {
    dwell.append(
      createElement("small", {}, `${formatDuration(region.dwell_low_ms)} to ${formatDuration(region.dwell_high_ms)}`),
    );
  }
  return createRow(region, region.dwell_ms / maxDwellMs, [
    region.visitors.toLocaleString(),
    dwell,
    formatDuration(region.mean_first_look_ms),
    formatPercent(region.calibrated_dwell_ms / region.dwell_ms),
  ]);
}

function renderTotals(report) {
  setText("report-name", report.installation);
  setText("report-dates", `${formatDateRange(report)} (${report.tz})`);
  setText("total-visitors", report.visitors.toLocaleString());
  setText("total-watchers", report.watchers.toLocaleString());
  setText("total-passers-by", report.passers_by.toLocaleString());
  setText("watcher-ratio", formatPercent(report.watcher_ratio));
  setText("total-visitor-time", formatDuration(report.visitor_ms));
  setText("total-off-screen-time", formatDuration(report.off_screen_ms));
  setText("total-unreadable-time", formatDuration(report.unread_ms));
  setText("total-camera-time", formatDuration(report.camera_ms));
  const unclassifiedCount = report.visitors - report.watchers - report.passers_by;
  const notes = ["A watcher looked for a second or more."];
  if (unclassifiedCount > 0)
    notes.push(`${unclassifiedCount.toLocaleString()} visitors came before watchers were counted.`);
  setText(
    "report-note",
    report.camera_ms ? notes.join(" ") : "Nothing was counted in these dates. Start counting under Exhibit.",
  );
}

function renderReport() {
  const { report } = state;
  if (!report) return;
  renderTotals(report);
  drawVisitorChart(getElement("visitor-chart"), report.periods, dateRangeForm.elements.by.value);
  setText("download-period-csv", `CSV by ${dateRangeForm.elements.by.value}`);
  drawDwellChart(getElement("dwell-chart"), report.dwell_distribution);
  const regions = report.regions.toSorted((first, second) => second.dwell_ms - first.dwell_ms);
  getElement("report-rows").replaceChildren(...regions.map((region) => createRegionRow(region, regions[0].dwell_ms)));

  const createSlideRow = (slide) =>
    createRow(slide, slide.exposure_ms / report.camera_ms, [slide.exposure_ms, slide.watched_ms].map(formatDuration));
  getElement("slide-report").hidden = report.slides.length < 2;
  getElement("slide-rows").replaceChildren(...report.slides.map(createSlideRow));
  renderHeatmaps(report);
}

/** Show every installation's totals for the same dates, while that section is expanded. */
async function refreshComparison() {
  const requestGeneration = generation;
  getElement("comparison-rows").replaceChildren();
  if (!getElement("comparison").open) return;
  const reports = [];
  for (const { name } of (await state.service.call("GET", "/v1/installations")).installations) {
    reports.push(await fetchReport({ by: "" }, name));
    if (requestGeneration !== generation) return;
  }
  const maxWatchers = Math.max(...reports.map(({ watchers }) => watchers));
  const rows = reports.map((report) =>
    createRow({ name: report.installation }, report.watchers / maxWatchers, [
      report.visitors.toLocaleString(),
      report.watchers.toLocaleString(),
      formatPercent(report.watcher_ratio),
      formatDuration(report.camera_ms),
    ]),
  );
  getElement("comparison-rows").replaceChildren(...rows);
}

/** Fetch the report, then schedule the next poll. A 4xx response clears the report and stops the polling. */
async function pollReport() {
  const requestGeneration = generation;
  try {
    const report = await fetchReport();
    if (requestGeneration !== generation) return;
    updateState({ report });
  } catch (error) {
    if (requestGeneration !== generation) return;
    showError(error);
    if (error.code === "refused" && error.status < 500) return updateState({ report: null });
  }
  pollTimer = setTimeout(pollReport, POLL_INTERVAL_MS + POLL_DELAY_PER_PERIOD_MS * (state.report?.periods.length ?? 0));
}

/** Hide the figures of the previous installation or dates at once, and fetch the new ones. */
function restartReport() {
  generation++;
  clearTimeout(pollTimer);
  updateState({ report: null });
  // A timer, because the reset event precedes the reset of the fields.
  pollTimer = setTimeout(() => {
    if (state.step !== "report" || !state.installation || !dateRangeForm.checkValidity()) return;
    pollReport();
    refreshComparison().catch(showError);
  });
}

function handleQueryChange() {
  hideError();
  restartReport();
}

function selectToday() {
  const now = new Date();
  const localTimeMs = now.getTime() - now.getTimezoneOffset() * MS_PER_MINUTE; // a date input reads it as UTC
  dateRangeForm.elements.from.valueAsNumber = localTimeMs;
  dateRangeForm.elements.to.valueAsNumber = localTimeMs;
  handleQueryChange();
}

watchState(["step", "installation"], restartReport);
watchState(["report"], renderReport);
dateRangeForm.onchange = handleQueryChange;
dateRangeForm.onreset = handleQueryChange;
getElement("select-today").onclick = selectToday;
getElement("comparison").ontoggle = () => refreshComparison().catch(showError);
getElement("print-report").onclick = () => print();
bindAction("download-csv", () => downloadFile(`${state.report.installation}.csv`, fetchReport({ format: "csv", by: "" })));
bindAction("download-period-csv", () =>
  downloadFile(`${state.report.installation} by ${dateRangeForm.elements.by.value}.csv`, fetchReport({ format: "csv" })),
);
