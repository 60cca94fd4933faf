// Building elements and formatting values.
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createShape(tag, attributes, ...children) {
  const element = document.createElementNS(getElement("histogram").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const createSpan = (className, ...children) => createElement("span", { className }, ...children);
const createParagraphs = (texts) => texts.filter(Boolean).map((text) => createElement("p", {}, text));
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatConfidence = (thousandths) => (Math.floor((thousandths + 4) / 10) / 100).toFixed(2);

// As m:ss.s, or h:mm:ss.s from an hour on
function formatSeconds(seconds) {
  const tenths = Math.round(seconds * 10), minutes = Math.floor(tenths / 600);
  const prefix = minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}`;
  return `${prefix}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

const formatTime = (row) => (row.live ? new Date(row.time * 1000).toLocaleString() : formatSeconds(row.time));
