// Repeats a refresh: never two at once, not in a hidden tab, and less often when it is costly.

const SHORTEST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 10_000;
const PAUSE_PER_COST = 2;

/**
 * @param {() => Promise<void>} refresh
 * @returns {{now: () => void, stop: () => void}}
 */
export function startPolling(refresh) {
  let timer;
  let isBusy = false;
  let isWantedAgain = false;
  let isStopped = false;

  async function now() {
    clearTimeout(timer);
    isWantedAgain = isBusy;
    if (isBusy || isStopped) return;
    isBusy = true;
    const start = performance.now();
    try {
      if (!document.hidden) await refresh();
    } finally {
      isBusy = false;
      const earned = PAUSE_PER_COST * (performance.now() - start);
      const pause = Math.min(Math.max(SHORTEST_PAUSE_MS, earned), LONGEST_PAUSE_MS);
      timer = setTimeout(now, isWantedAgain ? 0 : pause);
    }
  }

  now();
  return { now, stop: () => void (isStopped = true) };
}
