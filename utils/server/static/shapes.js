// Drawing regions and lines. Points are fractions of the image, so the flags suit a source of any size.
import { byId } from "./dom.js";

const HINTS = {
  region: "Drag a rectangle, or click a polygon's corners and then its first corner again. Esc cancels.",
  line: "Drag the line that objects should cross, or click its two ends. Esc cancels.",
  scroll: "Dragging an image scrolls the page. Select Region or Line to draw.",
};
const SNAP_DISTANCE_PIXELS = 10;

// Each is {tool, points, camera}, where `camera` counts from 1, or is null for all sources.
// Those of the run's own command also have `name`, `flag` and `is_in_pixels`.
let shapes = [];
const overlays = []; // in the order of the cameras
let status = null;
let tool = "region";
let draft = null; // a shape whose last point follows the pointer

// The first call restores what was drawn before a reload, Back, or a restart with the same sources.
export function showShapes(latestStatus) {
  const isFirstCall = !status;
  status = latestStatus;
  if (isFirstCall) {
    const saved = history.state;
    const getKey = ({ tool, points, camera }) => JSON.stringify([tool, points, camera]);
    const configuredKeys = status.shapes.map(getKey);
    const drawn = saved?.cameras === getCameraKey() ? saved.shapes.filter((shape) => !shape.flag) : [];
    const unapplied = drawn.filter((shape) => !configuredKeys.includes(getKey(shape)));
    shapes = saved?.run === status.run ? saved.shapes : [...status.shapes, ...unapplied];
    render();
  }
  renderPolygons(); // a shape in pixels needs the latest frame's size
}

const getCameraKey = () => JSON.stringify(status.sources.map(({ live, source }) => live && source));

function saveShapes() {
  history.replaceState({ run: status.run, cameras: getCameraKey(), shapes }, "");
}

export function enableDrawing(svg) {
  overlays.push(svg);
  const getPoint = (event) => {
    const box = svg.getBoundingClientRect();
    const fractions = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
    return fractions.map((x) => Number(Math.min(Math.max(x, 0), 1).toFixed(3)));
  };
  const isNear = (a, b) => Math.hypot((a[0] - b[0]) * svg.clientWidth, (a[1] - b[1]) * svg.clientHeight) < SNAP_DISTANCE_PIXELS;

  svg.onpointerdown = (event) => {
    if (event.button !== 0) return;
    svg.setPointerCapture(event.pointerId);
    if (draft?.svg !== svg) {
      const camera = overlays.length > 1 ? overlays.indexOf(svg) + 1 : null;
      draft = { tool, svg, camera, points: [getPoint(event), getPoint(event)], isDragging: true };
    }
  };
  svg.onpointermove = (event) => {
    if (draft?.svg !== svg) return;
    draft.points.splice(-1, 1, getPoint(event));
    render();
  };
  svg.onpointercancel = cancelDraft;
  svg.onpointerup = (event) => {
    if (draft?.svg !== svg) return;
    const point = getPoint(event);
    const corners = draft.points.slice(0, -1);
    const isRepeated = isNear(point, corners[0]) || isNear(point, corners.at(-1));
    if (!isRepeated && (draft.isDragging || draft.tool === "line")) commitDraft([corners[0], point]);
    else if (isRepeated && corners.length > 2) commitDraft(corners);
    else draft = { ...draft, points: isRepeated ? [...corners, point] : [...corners, point, point], isDragging: false };
    render();
  };
}

function commitDraft(points) {
  const hasArea = [0, 1].every((axis) => points.some((point) => point[axis] !== points[0][axis]));
  if (hasArea || draft.tool === "line") shapes.push({ tool: draft.tool, camera: draft.camera, points });
  draft = null;
  saveShapes();
}

function cancelDraft() {
  draft = null;
  render();
}

function getOutline({ tool, points, isDragging = points.length === 2 }) {
  const [[x1, y1], [x2, y2]] = points;
  return tool === "region" && isDragging ? [[x1, y1], [x2, y1], [x2, y2], [x1, y2]] : points;
}

// A new shape takes a name that the run does not use. Among several cameras, the suffix keeps it to one.
function formatFlags() {
  const usedNames = new Set(status?.shapes.map(({ name }) => name.replace(/@\d+$/, "")));
  return shapes.map(({ tool, points, camera, flag }) => {
    if (flag) return flag;
    let number = 1;
    while (usedNames.has(tool + number)) number++;
    usedNames.add(tool + number);
    return `${tool === "line" ? "--count-line" : "--roi"} ${tool}${number}${camera ? `@${camera}` : ""}=${points}`;
  }).join(" ");
}

function renderPolygons() {
  overlays.forEach((svg, index) => {
    const visibleShapes = [...shapes, draft].filter((shape) => shape && [null, index + 1].includes(shape.camera));
    const polygons = visibleShapes.map((shape) => {
      const [height, width] = shape.is_in_pixels ? (status.sources[index].size ?? [Infinity, Infinity]) : [1, 1];
      const polygon = document.createElementNS(svg.namespaceURI, "polygon");
      polygon.setAttribute("points", getOutline(shape).map(([x, y]) => [x / width, y / height]).join(" "));
      polygon.classList.toggle("configured", Boolean(shape.flag));
      return polygon;
    });
    svg.replaceChildren(...polygons);
  });
}

function render() {
  renderPolygons();
  document.body.classList.toggle("scrolling", tool === "scroll");
  byId("flags").value = formatFlags();
  byId("copy").textContent = "Copy";
  byId("copy").disabled = byId("undo").disabled = !shapes.length;
  byId("hint").textContent = HINTS[tool];
  for (const name in HINTS) byId(name).setAttribute("aria-pressed", name === tool);
}

for (const name in HINTS) {
  byId(name).onclick = () => {
    tool = name;
    cancelDraft();
  };
}
byId("undo").onclick = () => {
  shapes.pop();
  saveShapes();
  cancelDraft();
};
byId("copy").onclick = () => {
  byId("flags").select();
  // navigator.clipboard exists only on https and loopback.
  if (document.execCommand("copy")) byId("copy").textContent = "Copied";
};
addEventListener("keydown", (event) => event.key === "Escape" && cancelDraft());
render();
