// A video's timeline: a row for each class, with a bar for its best confidence in each bin of time.
const MAX_BINS = 300, MAX_CLASS_ROWS = 8, SNAP_PIXELS = 8;
const TICK_INTERVALS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];

const findNearest = (items, getDistance) => items.reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a), items[0]);

// `current` is the row that the viewer shows, if the timeline is in it.
function createTimeline(video, current) {
  const start = video[0].time, duration = Math.max(video.at(-1).time - start, 0.001), cutoff = getCutoff();
  const binCount = Math.min(video.length, MAX_BINS), barsByClass = new Map();
  const axis = { start, duration, binCount, getBin: (time) => ((time - start) / duration) * (binCount - 1) };
  for (const row of video) {
    for (const [category, confidence] of row.count ? filterDetections(row, cutoff) : []) {
      if (!barsByClass.has(category)) barsByClass.set(category, new Map());
      const bars = barsByClass.get(category), bin = Math.round(axis.getBin(row.time));
      if (confidence > (bars.get(bin)?.confidence ?? -1)) bars.set(bin, { bin, confidence, row });
    }
  }
  const visibleClasses = classes.filter((category) => barsByClass.has(category)).slice(0, MAX_CLASS_ROWS);
  const timeline = createElement("div", { className: "timeline" });
  for (const category of visibleClasses.length ? visibleClasses : [{ name: "nothing" }]) {
    const bars = [...(barsByClass.get(category)?.values() ?? [])];
    timeline.append(createSpan("clipped", category.name), createClassRow(video, axis, category, bars, current));
  }
  const omitted = barsByClass.size > visibleClasses.length ? `${barsByClass.size - visibleClasses.length} more: choose fewer classes to see them` : "";
  const ends = [start ? formatTime(video[0]) : "", omitted, formatTime(video.at(-1))].map((text) => createSpan("", text));
  timeline.append(createTicks(axis, video[0].live), createSpan("ends muted", ...ends));
  return timeline;
}

function createTicks({ start, duration, binCount, getBin }, isLive) {
  const minInterval = duration / (innerWidth > 1000 ? 8 : 3);
  const interval = TICK_INTERVALS.find((x) => x >= minInterval) ?? 86400 * Math.ceil(minInterval / 86400);
  const ticks = createSpan("ticks muted");
  for (let index = Math.ceil(start / interval); index * interval <= start + duration; index++) {
    const time = index * interval, date = new Date(time * 1000), fraction = (getBin(time) + 0.5) / binCount;
    const dateText = interval < 86400 ? date.toLocaleTimeString([], { hourCycle: "h23" }) : date.toLocaleDateString();
    const text = isLive ? dateText : formatSeconds(time).replace(interval < 1 ? "" : ".0", "");
    ticks.appendChild(createSpan("tick", createSpan("", text))).style.setProperty("--fraction", fraction);
  }
  return ticks;
}

// A slider over the bars. Arrow keys, Home and End move its cursor, and Enter opens the thumbnail there.
function createClassRow(video, axis, category, bars, current) {
  const d = bars.map(({ bin, confidence }) => `M${bin},1000v-${confidence}h1V1000Z`).join("");
  const cursor = createShape("line", { y2: 1000, visibility: "hidden" });
  const slider = createShape("svg", {
    class: "timeline-slider", viewBox: `0 0 ${axis.binCount} 1000`, preserveAspectRatio: "none", tabindex: 0, role: "slider",
    "aria-label": `${category.name} over time`, "aria-valuemax": Math.max(bars.length - 1, 0), "aria-valuenow": 0,
  }, createShape("path", { d, fill: category.color ?? "none", stroke: category.color ?? "none" }), cursor);
  const findBar = (bin) => findNearest(bars, (bar) => Math.abs(bar.bin - bin));
  let barIndex = 0;

  function drawCursor(bin) {
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, bin + 0.5);
    cursor.removeAttribute("visibility");
  }

  function selectBar(index) {
    barIndex = Math.min(Math.max(index, 0), bars.length - 1);
    const { bin, confidence, row } = bars[barIndex];
    drawCursor(bin);
    slider.setAttribute("aria-valuenow", barIndex);
    slider.setAttribute("aria-valuetext", `${formatTime(row)}, ${formatConfidence(confidence)}`);
  }

  // Within a second before each bar's frame, the run saved a thumbnail in which the class is at least as confident.
  function openThumbnail(bar, time) {
    const thumbnailRows = video.filter((row) => row.picture), cutoff = getCutoff();
    const matches = thumbnailRows.filter((row) => bar && filterDetections(row, cutoff).some(([x]) => x === category));
    const row = findNearest(matches.length ? matches : thumbnailRows, (x) => Math.abs(x.time - (bar?.row.time ?? time)));
    if (row) openViewer(row, true);
    saveState();
  }

  if (current) {
    const bin = Math.round(axis.getBin(current.time));
    barIndex = Math.max(bars.indexOf(findBar(bin)), 0);
    drawCursor(bin);
  }
  slider.onfocus = () => bars.length && !current && selectBar(barIndex);
  slider.onclick = (event) => {
    const bounds = slider.getBoundingClientRect(), binWidth = bounds.width / axis.binCount;
    const bin = (event.clientX - bounds.left) / binWidth - 0.5, bar = findBar(bin);
    const isOnBar = bar && (Math.abs(bar.bin - bin) - 0.5) * binWidth <= SNAP_PIXELS;
    openThumbnail(isOnBar ? bar : null, axis.start + (axis.duration * bin) / Math.max(axis.binCount - 1, 1));
  };
  slider.onkeydown = (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1, PageDown: -10, PageUp: 10, Home: -MAX_BINS, End: MAX_BINS }[event.key];
    if (event.altKey || event.metaKey) return;
    if (event.key === "Enter" || event.key === " ") openThumbnail(bars[barIndex], axis.start);
    else if (offset && bars.length && !(current && event.key.startsWith("Arrow"))) selectBar(barIndex + offset);
    else return; // in the viewer, arrow keys step through the thumbnails
    event.preventDefault();
  };
  return slider;
}
