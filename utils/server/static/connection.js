// The status requests and the WebSocket, and why they fail.

const REQUEST_TIMEOUT_MS = 3000; // with the polling interval, stale data is marked within 5 seconds
const RECONNECT_TIMEOUT_MS = 15000;
const RUN_ENDED_CODE = 4000;

let socket = null;
let waitStartTime = null; // when the wait for the socket's next message began, by performance.now()
let hasRunEnded = false;

// Returns {status}, or {failure: {state, cause}}.
export async function fetchStatus() {
  const fail = (state, cause) => {
    socket?.close();
    return { failure: { state, cause } };
  };
  try {
    const response = await fetch("status", { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    if (response.status === 401) {
      return fail("Token expired", "lookonce rejects this page's token. Open the address that it printed at its latest start.");
    }
    if (!response.ok) return fail("Not connected", `The server or a proxy responded with HTTP ${response.status}.`);
    const status = await response.json();
    hasRunEnded = false;
    return { status };
  } catch (error) {
    if (hasRunEnded) return fail("Stopped", "The run has ended. This page reconnects if lookonce starts again.");
    if (["TimeoutError", "AbortError"].includes(error.name)) {
      return fail("Not responding", "Requests time out: lookonce is suspended or hung, or the network or tunnel is down.");
    }
    return fail("Not connected", "The connection failed: lookonce has exited, or the network or tunnel is closed.");
  }
}

// The server answers each request for frames within a second, even if it has none.
export const isStreamStale = () => waitStartTime !== null && performance.now() - waitStartTime > REQUEST_TIMEOUT_MS;

// Opens the socket unless it is open and responsive. `onFrame(panelIndex, blob)` returns a promise.
export function ensureStream(onFrame) {
  const isTimedOut = socket && waitStartTime !== null && performance.now() - socket.activeAt > RECONNECT_TIMEOUT_MS;
  if (socket?.readyState <= WebSocket.OPEN && !isTimedOut) return;
  socket?.close();
  const newSocket = (socket = new WebSocket(new URL("live", location.href).href.replace("http", "ws")));
  const startWaiting = () => {
    newSocket.activeAt = performance.now();
    waitStartTime ??= newSocket.activeAt;
  };
  const requestFrames = () => {
    if (newSocket.readyState !== WebSocket.OPEN) return;
    startWaiting();
    newSocket.send("more");
  };
  const pendingPaints = [];
  startWaiting();
  newSocket.binaryType = "arraybuffer";
  newSocket.onopen = requestFrames;
  newSocket.onclose = ({ code }) => (hasRunEnded ||= code === RUN_ENDED_CODE);
  newSocket.onmessage = async ({ data }) => {
    waitStartTime = null;
    if (typeof data !== "string") {
      startWaiting();
      pendingPaints.push(onFrame(new DataView(data).getUint16(0), new Blob([data.slice(2)])));
      return;
    }
    await Promise.allSettled(pendingPaints.splice(0));
    requestAnimationFrame(requestFrames); // never fires in a hidden tab, which therefore causes no rendering
  };
}

// A page in the back/forward cache must not count as a viewer.
addEventListener("pagehide", () => {
  socket?.close();
  waitStartTime = null;
});
