// The HTTP client.

import { combineSignals, computeBackoffMs, sleep } from "./backoff.js";
import { GazeError } from "./errors.js";

/** @import * as api from "../gazeserve.js" */

const REQUEST_TIMEOUT_MS = 20_000;
const DEFAULT_RETRY_TIMEOUT_MS = 30_000;
const RETRYABLE_STATUS_CODES = [408, 429, 502, 503, 504];
const LOOPBACK_HOST = /^(localhost|.+\.localhost|127(\.\d+){3}|\[::1\])$/;
const PRIVATE_HOST = /^(.+\.local|(10\.\d+|192\.168|172\.(1[6-9]|2\d|3[01]))(\.\d+){2})$/;

/**
 * Send one request and read its body: JSON is parsed, and any other type is a Blob.
 * @param {string} url
 * @param {RequestInit} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<{response?: Response, content?: any}>} Empty after a network error or a timeout.
 */
async function sendRequest(url, request, signal) {
  const requestSignal = combineSignals(signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS));
  try {
    const response = await fetch(url, { ...request, signal: requestSignal });
    if (response.status === 204) return { response, content: null };
    const isJson = response.headers.get("Content-Type")?.includes("json");
    return { response, content: await (isJson ? response.json() : response.blob()) };
  } catch {
    signal?.throwIfAborted();
    return {};
  }
}

/**
 * Return whether the browser's Local Network Access permission for `url` is denied. `fetch` reports that exactly as it
 * does a CORS failure or an outage.
 * @param {URL} url
 */
async function isLocalNetworkDenied({ hostname }) {
  if (!globalThis.location || location.hostname === hostname) return false;
  // Chrome 142 had one permission for both address spaces. A query rejects if the browser does not know the name.
  for (const name of [LOOPBACK_HOST.test(hostname) ? "loopback-network" : "local-network", "local-network-access"]) {
    const status = await navigator.permissions.query(/** @type {any} */ ({ name })).catch(() => null);
    if (status) return status.state === "denied";
  }
  return false;
}

/** @implements {api.Service} */
export class Service {
  #apiKey;

  /** @param {api.ServiceOptions} [options] */
  constructor({ url = new URL(".", import.meta.url), key, patienceMs = DEFAULT_RETRY_TIMEOUT_MS } = {}) {
    const baseUrl = URL.canParse(url, globalThis.location?.href) && new URL(url, globalThis.location?.href);
    if (!baseUrl || !["http:", "https:"].includes(baseUrl.protocol)) {
      throw new TypeError(`url must be the service's HTTP or HTTPS URL, such as http://127.0.0.1:8000, got ${url}`);
    }
    this.url = baseUrl.href.replace(/\/?$/, "/");
    this.patienceMs = patienceMs;
    this.#apiKey = key;
  }

  /** @type {api.Service["call"]} */
  async call(method, path, body, { signal, headers = {} } = {}) {
    const url = this.url + path.replace(/^\//, "");
    const request = this.#buildRequest(method, body, headers);
    new Request(url, request); // throws for an invalid header or body, which `fetch` would report like an outage
    const deadlineMs = performance.now() + this.patienceMs;
    for (let failureCount = 0; ; failureCount++) {
      const { response, content } = await sendRequest(url, request, signal);
      if (response?.ok) return content;
      const isAlreadyDeleted = response?.status === 404 && method === "DELETE" && failureCount > 0;
      if (isAlreadyDeleted) return /** @type {any} */ (null); // by an earlier attempt whose response was lost

      const retryAfterS = Number(response?.headers.get("Retry-After")) || 0;
      const delayMs = computeBackoffMs(failureCount) + 1000 * retryAfterS;
      const isRetryable = !response || RETRYABLE_STATUS_CODES.includes(response.status);
      const isLastAttempt = !isRetryable || performance.now() + delayMs > deadlineMs;
      if (!response) await this.#requireLocalNetworkAccess(isLastAttempt);
      if (isLastAttempt) {
        if (response) throw new GazeError("refused", content?.detail ?? `HTTP ${response.status}`, response.status);
        const corsHint = globalThis.location ? `, or GAZESERVE_CORS_ORIGINS does not list ${location.origin}` : "";
        throw new GazeError("unreachable", `${this.url} does not respond${corsHint}.`);
      }
      await sleep(delayMs, signal);
    }
  }

  /**
   * Throw if the browser blocks this page's requests to the service's network.
   * @param {boolean} isLastAttempt A DNS name may be public, so its requests are retried until then.
   */
  async #requireLocalNetworkAccess(isLastAttempt) {
    const url = new URL(this.url);
    const isLocal = LOOPBACK_HOST.test(url.hostname) || PRIVATE_HOST.test(url.hostname);
    if (!(isLocal || isLastAttempt) || !(await isLocalNetworkDenied(url))) return;
    const remedy = "Allow local network access for this site in the browser's address bar.";
    if (isLocal) throw new GazeError("network_denied", `The browser blocks this page from ${this.url}. ${remedy}`);
    throw new GazeError("unreachable", `${this.url} does not respond. If it is on the local network: ${remedy}`);
  }

  /**
   * @param {api.Method} method
   * @param {any} body
   * @param {Record<string, string>} extraHeaders
   * @returns {RequestInit}
   */
  #buildRequest(method, body, extraHeaders) {
    const headers = Object.entries(extraHeaders);
    if (this.#apiKey) headers.push(["Authorization", `Bearer ${this.#apiKey}`]);
    const isBinary = body instanceof Blob || body instanceof ArrayBuffer || ArrayBuffer.isView(body);
    const isJson = body !== undefined && !isBinary;
    if (isJson) headers.push(["Content-Type", "application/json"]);
    return { method, headers: Object.fromEntries(headers), body: isJson ? JSON.stringify(body) : body };
  }
}
