// A thumbnail with its boxes, as a card and in the viewer. Both load the same file.
const getOutline = ([, , left, top, right, bottom, path]) => path ?? `M${left},${top}H${right}V${bottom}H${left}Z`;
const getArea = ([, , left, top, right, bottom]) => (right - left) * (bottom - top);
const groupByClass = (row) => [...Map.groupBy(filterDetections(row), ([category]) => category)];

function summarizeRow(row) {
  return groupByClass(row).map(([category, detections]) => `${detections.length} ${category.name}`).join(", ") || "nothing";
}

function createCard(row, onclick) {
  const name = createSpan("clipped name", "time" in row ? `${formatTime(row)} ${row.name}` : row.name);
  const best = createSpan("best", row.count ? formatConfidence(row.best) : "");
  const notes = createSpan("ends muted", createSpan("clipped", summarizeRow(row)), best);
  const children = row.labels ? [createComparison(row), name] : [createStage(row), name, notes];
  return createElement("button", { className: "card", title: row.source, onclick }, ...children);
}

function createStage(row) {
  const [width, height] = row.size;
  const paths = groupByClass(row).reverse().map(([{ color }, detections]) => {
    const fill = run.task === "segment" ? color : "none";
    return createShape("path", { d: detections.map(getOutline).join(""), stroke: color, fill });
  });
  if (row.context) paths.unshift(createShape("path", { d: row.context.map(getOutline).join(""), class: "context" }));
  const overlay = createShape("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, ...paths);
  const image = createElement("img", { loading: "lazy", alt: "", src: row.picture });
  image.onerror = () => image.replaceWith(createSpan("missing muted", "This picture is no longer in thumbnails/"));
  const thumbnail = createSpan("thumbnail", image, overlay);
  thumbnail.style.setProperty("--ratio", width / height);
  return createSpan("stage", thumbnail);
}

// Labels the boxes of a rendered thumbnail. A tag that overlaps one of higher confidence shows only on hover or tap.
function addTags(thumbnail, row) {
  const [width, height] = row.size;
  const entries = filterDetections(row).map((detection) => {
    const [category, confidence, left, top] = detection;
    const text = confidence === null ? category.name : `${category.name} ${formatConfidence(confidence)}`;
    const tag = thumbnail.appendChild(createSpan("tag", text)), position = `${(100 * left) / width}%`;
    tag.style.left = position;
    tag.style.translate = `min(0px, ${100 - (100 * left) / width}cqw - 100%)`; // within the thumbnail's right edge
    tag.style.top = `max(${(100 * top) / height}% - 17px, 0px)`; // above the box, if there is room
    tag.style.background = category.color;
    const target = createShape("path", { d: getOutline(detection), class: "target" }, createShape("title", {}, text));
    target.onpointerenter = () => activateTag(tag);
    target.onpointerleave = (event) => event.pointerType === "touch" || activateTag(null);
    return { tag, target, area: getArea(detection) };
  });
  const activateTag = (tag) => entries.forEach((entry) => entry.tag.classList.toggle("active", entry.tag === tag));
  const byArea = entries.toSorted((a, b) => b.area - a.area); // small boxes last, so that large ones do not cover them
  thumbnail.querySelector("svg").append(...byArea.map((entry) => entry.target));
  const intersects = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const occupied = [];
  for (const [tag, bounds] of entries.map(({ tag }) => [tag, tag.getBoundingClientRect()])) {
    if (occupied.some((other) => intersects(bounds, other))) tag.classList.add("overlapped");
    else occupied.push(bounds);
  }
}

let viewer = null; // while it is open: { row, fromTimeline }

// The arrow buttons step through the grid's rows, or with `fromTimeline` through those of the row's video.
function openViewer(row, fromTimeline) {
  const dialog = getElement("viewer"), body = getElement("viewer-body");
  const focusedSliderIndex = [...body.querySelectorAll(".timeline-slider")].indexOf(document.activeElement);
  viewer = { row, fromTimeline };
  getElement("viewer-name").textContent = row.source + ("time" in row ? ` at ${formatTime(row)}, frame ${row.frame}` : "");
  if (row.labels) body.replaceChildren(createComparison(row));
  else body.replaceChildren(createStage(row), createElement("p", {}, summarizeRow(row)));
  if ("time" in row) body.append(createTimeline(videos.get(getSourceKey(row)), row));
  if (!dialog.open) dialog.showModal();
  body.querySelectorAll(".timeline-slider")[focusedSliderIndex]?.focus();
  const sides = row.labels ? splitRow(row) : [row];
  body.querySelectorAll(".thumbnail").forEach((thumbnail, index) => addTags(thumbnail, sides[index]));
}

function stepViewer(offset) {
  const video = viewer.fromTimeline && videos.get(getSourceKey(viewer.row));
  const sequence = video ? video.filter((row) => row.picture) : gridRows;
  const row = sequence[sequence.indexOf(viewer.row) + offset];
  if (row) openViewer(row, viewer.fromTimeline);
}

function closeViewer() {
  viewer = null;
  getElement("viewer").close();
}
