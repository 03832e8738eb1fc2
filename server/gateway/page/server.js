// The HTTP client. It retries while the server is overloaded or unavailable.
const SLOW_RESPONSE_MS = 5000;
const UNAVAILABLE_STATUSES = [502, 503, 504];

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function sleep(milliseconds, signal) {
  return new Promise((resolve, reject) => {
    const onAbort = () => reject(signal.reason);
    signal.throwIfAborted();
    signal.addEventListener("abort", onAbort, { once: true });
    setTimeout(() => resolve(signal.removeEventListener("abort", onAbort)), milliseconds);
  });
}

// Returns a function that sends requests. `onWait` receives the reason that a request is delayed,
// or "" once none is.
export function createClient(getApiKey, onWait) {
  const waitReasons = new Map();

  function setWaitReason(requestId, reason) {
    reason ? waitReasons.set(requestId, reason) : waitReasons.delete(requestId);
    onWait([...waitReasons.values()].at(-1) ?? "");
  }

  // Returns an empty object on a network error.
  async function fetchOnce(path, options) {
    const apiKey = getApiKey();
    if (!/^[!-~]*$/.test(apiKey)) throw new HttpError(401, "An API key must be ASCII, with no spaces.");
    const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
    const startTime = performance.now();
    try {
      const response = await fetch(path, { ...options, headers });
      return { response, body: await response.blob(), latencyMs: performance.now() - startTime };
    } catch {
      options.signal.throwIfAborted();
      return {};
    }
  }

  // Retries until the request succeeds or fails with a non-retryable status.
  return async function sendRequest(path, options) {
    const requestId = Symbol();
    const reportWait = (reason) => setWaitReason(requestId, reason);
    try {
      for (;;) {
        const timer = setTimeout(reportWait, SLOW_RESPONSE_MS, "The server has not responded yet. Waiting…");
        const result = await fetchOnce(path, options).finally(() => clearTimeout(timer));
        const { response, body } = result;
        if (response?.ok) return result;
        if (!response) reportWait("The server cannot be reached. Retrying…");
        else if (response.status === 429) reportWait("The server is busy. Retrying…");
        else if (UNAVAILABLE_STATUSES.includes(response.status)) reportWait("The server is not ready. Retrying…");
        else throw new HttpError(response.status, await getErrorMessage(response.status, body, getApiKey()));
        const retryAfterSeconds = Number(response?.headers.get("Retry-After")) || 1;
        await sleep(1000 * retryAfterSeconds * (1 + Math.random() / 4), options.signal);
      }
    } finally {
      reportWait("");
    }
  };
}

async function getErrorMessage(status, body, apiKey) {
  if (status === 401) return apiKey ? "The API key is invalid." : "This server requires an API key.";
  try {
    return JSON.parse(await body.text()).error.message;
  } catch {
    return `The server responded with status ${status}.`;
  }
}
