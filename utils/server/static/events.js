// The list of recent events, and their player.
import { byId, cloneTemplate, formatCounts, formatSeconds, joinParts, setTextsByClass } from "./dom.js";

const player = byId("player");
const video = player.querySelector("video");
const cards = new Map(); // by the event's number

function formatTime(event, isLive) {
  const start = event.time_of_day
    ? new Date(event.time_of_day).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" })
    : `At ${formatSeconds(event.start)}`;
  if (event.end !== null) return joinParts([start, `${Math.max(Math.round(event.end - event.start), 1)} s`]);
  return joinParts([start, event.interrupted ? "interrupted" : isLive && "now"]);
}

export function showEvents({ events, sources }, isConnected) {
  byId("no-events").hidden = Boolean(events?.length);
  byId("no-events").textContent = events ? "None yet." : "Run with --save-events to record them.";
  for (const event of (events ?? []).toReversed()) {
    if (!cards.has(event.number)) {
      cards.set(event.number, cloneTemplate("event"));
      byId("events").prepend(cards.get(event.number));
    }
    const card = cards.get(event.number);
    const summary = joinParts([formatCounts(event.counts), event.regions?.join(", ")]);
    const panel = sources.find(({ source }) => source === event.source);
    const time = formatTime(event, isConnected && panel?.state === "running");
    const note = event.end !== null && event.clip === false && "Clip removed";
    const origin = event.time_of_day ? (panel?.title ?? event.source) : event.id;
    setTextsByClass(card, { "event-summary": summary, "event-time": time, "event-origin": joinParts([note, origin]) });
    const image = card.querySelector("img");
    const snapshot = `events/${event.number}/snapshot?${event.end}`; // the snapshot is replaced when the event ends
    image.hidden = !event.snapshot;
    image.onerror = () => image.removeAttribute("src"); // so that the next status retries it
    if (isConnected && event.snapshot && image.getAttribute("src") !== snapshot) image.src = snapshot;
    card.disabled = !(event.clip && isConnected);
    card.onclick = () => playClip(event, joinParts([summary, time, origin]));
  }
  for (const [number, card] of cards) {
    if (!events.some((event) => event.number === number)) {
      card.remove();
      cards.delete(number);
    }
  }
}

function playClip(event, title) {
  byId("playing").textContent = title;
  byId("unplayable").hidden = true;
  video.hidden = false;
  video.src = `events/${event.number}/clip`;
  player.showModal();
}

video.onerror = () => {
  video.hidden = true;
  byId("unplayable").hidden = false;
};
player.onclose = () => video.pause();
