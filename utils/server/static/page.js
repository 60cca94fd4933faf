// Polls the run's status, and shows the header and a panel for each source.
import { ensureStream, fetchStatus, isStreamStale } from "./connection.js";
import { byId, cloneTemplate, formatCounts, joinParts, setText, setTextsByClass } from "./dom.js";
import { showEvents } from "./events.js";
import { FrameView } from "./frames.js";
import { enableDrawing, showShapes } from "./shapes.js";

const POLL_INTERVAL_MS = 1000;
const IDLE_SECONDS = 3; // after which the age of a file's latest result is shown
const CONNECTING = { state: "Connecting", cause: "" };
const NO_STREAM_MESSAGE = "Frames are not arriving: the connection is too slow, or a proxy blocks WebSockets";

const frameViews = [];
let status = null; // the latest that arrived
let failure = CONNECTING; // {state, cause} while `status` is stale
let receivedAt = null;

function describeObjects(source) {
  const regions = Object.entries(source.regions).map(([name, count]) => `${name}: ${count}`);
  const crossings = Object.entries(source.crossings).flatMap(([line, directions]) =>
    Object.entries(directions).map(([direction, counts]) => `${line} ${direction}: ${formatCounts(counts)}`),
  );
  return joinParts([formatCounts(source.counts) || "Nothing in view", ...regions, ...crossings]);
}

function describeRates(source) {
  const losses = source.live ? [`${source.dropped} dropped`, `${source.gaps} ${source.gaps === 1 ? "gap" : "gaps"}`] : [];
  const isActive = source.state === "running" && !status.finished;
  const age = isActive && source.result_age > IDLE_SECONDS && `latest ${Math.round(source.result_age)} s ago`;
  return joinParts([isActive && `${source.rate.toFixed(1)} fps`, `${source.frames} frames`, age, ...losses]);
}

// Returns why the panel's frame is stale, or null.
function getStaleCause(source) {
  if (failure) return `No data since ${receivedAt.toLocaleTimeString()}`;
  if (source.problem) return `${source.state === "down" ? "Down" : "Stalled"}: ${source.problem}`;
  return isStreamStale() ? NO_STREAM_MESSAGE : null;
}

function showSource(source, index) {
  const panel = byId("sources").children[index] ?? byId("sources").appendChild(cloneTemplate("source"));
  if (!frameViews[index]) {
    frameViews[index] = new FrameView(panel, render);
    enableDrawing(panel.querySelector("svg"));
  }
  const { caption } = frameViews[index];
  const staleCause = getStaleCause(source);
  const isStarting = source.state === "starting";
  const startingText = status.finished ? "No frames" : source.up ? "Waiting for a result" : "Connecting";
  frameViews[index].setHistory(status.history_length, !failure);
  panel.classList.toggle("stale", Boolean(staleCause));
  panel.classList.toggle("down", source.state === "down");
  panel.classList.toggle("idle", status.finished || isStarting);
  setTextsByClass(panel, {
    name: caption?.source ?? (source.title || "Files"),
    address: source.live && status.sources.length > 1 ? source.source : "",
    badge: staleCause || (isStarting && source.frames) ? "Not live" : "",
    statistics: failure ? "" : describeRates(source),
    counts: staleCause ?? caption?.text ?? (isStarting ? startingText : describeObjects(source)),
  });
}

function getRunState() {
  const states = new Set(status.sources.map((source) => source.state));
  if (status.finished) return { state: "Finished" };
  if (states.has("running")) return { state: "Running" };
  if (states.has("stalled")) return { state: "Stalled", cause: "lookonce responds, but is not processing frames." };
  return states.has("starting") ? { state: "Starting" } : { state: "Down", cause: "No camera is sending frames." };
}

function render() {
  const { state, cause = "" } = failure ?? getRunState();
  setText(byId("state"), state);
  setText(byId("cause"), cause);
  byId("state").classList.toggle("failed", Boolean(cause));
  byId("cause").hidden = !cause;
  if (!status) return;
  setText(byId("run-directory"), status.folder);
  byId("sources").classList.toggle("four-panels", status.sources.length === 4);
  status.sources.forEach(showSource);
  showShapes(status);
  showEvents(status, !failure);
}

async function pollStatus() {
  const response = await fetchStatus();
  if (status && response.status && response.status.run !== status.run) return location.reload();
  setTimeout(pollStatus, POLL_INTERVAL_MS);
  failure = response.failure;
  if (!failure) [status, receivedAt] = [response.status, new Date()];
  render();
  if (!failure) ensureStream((index, blob) => frameViews[index].setLatestImage(blob));
}

// Timers are suspended in a hidden tab and in the back/forward cache, so the status may be old on return.
document.addEventListener("visibilitychange", () => {
  if (failure || Date.now() - receivedAt < 3 * POLL_INTERVAL_MS) return;
  failure = CONNECTING;
  render();
});
history.replaceState(history.state, "", location.pathname); // the token is in a cookie now
pollStatus();
