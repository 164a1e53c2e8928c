// Runs exhibits from another computer: the list of installations, their links, and the remote stop.

import { bindAction, runAction } from "./actions.js";
import { createElement, getElement, setText } from "./dom.js";
import { ignoreNotFound, showError } from "./errors.js";
import { createLink, getInstallationPath, saveInstallation, sessionIdsByLinkId, switchInstallation } from "./installation.js";
import { state, watchState } from "./state.js";

const POLL_INTERVAL_MS = 5000;

/** The JSON that each list was last rendered from. An unchanged list is left alone, to keep its focus. */
const renderedContent = new Map();

/**
 * @param {string} id
 * @param {any[]} items
 * @param {(item: any, index: number) => HTMLElement} createItem
 */
function renderList(id, items, createItem) {
  const content = JSON.stringify(items);
  if (renderedContent.get(id) === content) return;
  renderedContent.set(id, content);
  getElement(id).replaceChildren(...items.map(createItem));
}

/** @param {string} timestamp */
function formatTime(timestamp) {
  return new Date(timestamp).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

function describeStatus({ live, stopped, last_streamed_at }) {
  if (stopped) return "Stopped";
  if (live) return "Live";
  return last_streamed_at ? `Last live ${formatTime(last_streamed_at)}` : "Never live";
}

function createInstallationItem({ name, status, live, isOpen }) {
  const label = createElement("small", { className: live ? "live" : "" }, status);
  const button = createElement("button", { ariaCurrent: String(isOpen) }, createElement("bdi", {}, name), label);
  button.onclick = () => runAction(button, () => switchInstallation(name));
  return createElement("li", {}, button);
}

function createLinkItem({ id, sessionId, created_at }, index) {
  const input = createElement("input", {
    value: sessionId ? new URL(`#session=${sessionId}`, location.href).href : "",
    placeholder: "Shown only when it was made",
    readOnly: true,
    ariaLabel: `Link ${index + 1}`,
  });
  input.onfocus = () => input.select();
  const button = createElement("button", { className: "danger", ariaLabel: `Revoke link ${index + 1}` }, "Revoke");
  async function revokeLink() {
    if (!confirm("Revoke this link? An exhibit that uses it stops for good. Its totals stay.")) return;
    await state.service.call("DELETE", `${getInstallationPath()}/links/${id}`).catch(ignoreNotFound);
    await refreshLinks();
    getElement("create-link").focus();
  }
  button.onclick = () => runAction(button, revokeLink);
  return createElement("li", {}, input, createElement("span", { className: "small" }, formatTime(created_at)), button);
}

async function refreshLinks() {
  const name = state.installation?.name;
  if (!name || state.step !== "exhibit") return;
  const response = await state.service.call("GET", `${getInstallationPath()}/links`).catch(ignoreNotFound);
  if (state.installation?.name !== name) return;
  const links = response?.links.filter(({ mode }) => mode === "walk_up") ?? [];
  const items = links.map((link) => ({ ...link, sessionId: sessionIdsByLinkId.get(link.id) }));
  renderList("link-list", items, createLinkItem);
}

async function refreshLists() {
  const isShown = ["exhibit", "report"].includes(state.step) && !getElement("overlay").open;
  if (!isShown || state.isLocked || !("key_required" in state.features)) return;
  const { installations } = await state.service.call("GET", "/v1/installations");
  const items = installations.map((summary) => ({
    name: summary.name,
    live: summary.live,
    status: describeStatus(summary),
    isOpen: summary.name === state.installation?.name,
  }));
  renderList("installation-list", items, createInstallationItem);
  await refreshLinks();
}

watchState(["installation"], () => {
  setText("toggle-stopped", state.installation?.stopped ? "Resume the exhibit" : "Stop the exhibit");
  const list = getElement("link-list");
  if (list.dataset.installation !== state.installation?.name) renderList("link-list", [], createLinkItem);
  list.dataset.installation = state.installation?.name;
});
watchState(["step", "installation", "session", "features"], () => refreshLists().catch(showError));
setInterval(() => refreshLists().catch(() => {}), POLL_INTERVAL_MS); // the next action reports an outage

bindAction("create-link", async () => {
  await saveInstallation();
  await createLink();
  await refreshLinks();
  getElement("link-list").lastChild.firstChild.focus();
});
bindAction("toggle-stopped", () => saveInstallation({ stopped: !state.installation.stopped }));
