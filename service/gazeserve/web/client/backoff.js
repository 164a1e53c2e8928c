// Exponential backoff, and abortable delays.

const INITIAL_BACKOFF_MS = 250;
const MAX_BACKOFF_MS = 5000;

/**
 * Return the delay before the next attempt: exponential backoff with equal jitter.
 * @param {number} failureCount Consecutive failures before the one that just occurred.
 */
export function computeBackoffMs(failureCount) {
  const maxDelayMs = Math.min(INITIAL_BACKOFF_MS * 2 ** failureCount, MAX_BACKOFF_MS);
  return maxDelayMs * (0.5 + Math.random() / 2);
}

/**
 * Resolve after `delayMs`, or reject as soon as `signal` aborts.
 * @param {number} delayMs
 * @param {AbortSignal} [signal]
 */
export async function sleep(delayMs, signal) {
  signal?.throwIfAborted();
  const { promise, resolve } = Promise.withResolvers();
  const timer = setTimeout(resolve, delayMs);
  signal?.addEventListener("abort", resolve);
  await promise;
  clearTimeout(timer);
  signal?.removeEventListener("abort", resolve);
  signal?.throwIfAborted();
}

/**
 * Return a signal that aborts when any of the defined `signals` does.
 * @param {...(AbortSignal | undefined)} signals
 */
export function combineSignals(...signals) {
  return AbortSignal.any(signals.filter((signal) => signal !== undefined));
}
