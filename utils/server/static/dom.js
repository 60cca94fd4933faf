// Names come from users and cameras, so they are only ever set as text.

export const byId = (id) => document.getElementById(id);
export const cloneTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const formatCounts = (counts) => Object.entries(counts).map(([name, count]) => `${count} ${name}`).join(", ");
export const joinParts = (parts) => parts.filter(Boolean).join(" · ");
export const formatSeconds = (seconds) =>
  `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

// Unchanged text is not set again, so that a selection survives and screen readers do not repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = element.title = text;
}

export function setTextsByClass(parent, texts) {
  for (const [name, text] of Object.entries(texts)) setText(parent.querySelector(`.${name}`), text);
}
