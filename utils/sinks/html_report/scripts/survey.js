// A video's line crossings by direction and class in time bins, and the heat map of its tracks.
const BIN_INTERVALS = [1, 2, 5, 10, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21600, 86400], MAX_AUTO_BINS = 15, MAX_SELECTED_BINS = 1500;
const HEAT_MAP_CELLS = 160, HEAT_RADIUS_CELLS = 2, PATH_SCALE = 1000; // the cells are along the longer side
const HEAT_COLORS = [[40, 90, 255], [0, 220, 200], [255, 230, 0], [255, 40, 0]]; // from one track to the maximum
const surveyRows = Map.groupBy(rows.filter((row) => row.crossings || row.paths), getSourceKey);
const surveyCache = new Map(); // by source, since the confidence slider renders often and changes nothing here

// Returns the elements that follow the timeline of `video`: none unless it was tracked.
function createSurvey(video) {
  const key = getSourceKey(video[0]), includesEarlier = getElement("earlier").checked;
  const settings = JSON.stringify([classes.map((x) => x.selected), includesEarlier, getElement("interval").value]);
  if (!surveyRows.has(key)) return [];
  if (surveyCache.get(key)?.settings !== settings) {
    const scope = surveyRows.get(key).filter((row) => includesEarlier || !isEarlier(row));
    const hidden = new Set(classes.filter((x) => !x.selected).map((x) => x.name));
    const selectItems = (field) => scope.flatMap((row) => row[field] ?? []).filter(([name]) => !hidden.has(name));
    const crossings = selectItems("crossings").map(([name, time, line, direction, speed]) => ({ name, time, line, direction, speed }));
    const byLine = Map.groupBy(crossings, (x) => x.line), bins = createBins(video);
    const lines = video[0].earlier ? [] : run.lines.filter((x) => x.isShared || byLine.has(x.name));
    const names = new Set([...lines.map((x) => x.name), ...byLine.keys()]);
    const counts = [...names].map((name) => createLineCounts(name, byLine.get(name) ?? [], bins));
    const element = createElement("div", { className: "survey" }, ...createHeatMap(video, selectItems("paths"), lines));
    if (counts.length) element.append(createElement("div", { className: "lines" }, ...counts));
    surveyCache.set(key, { settings, element });
  }
  return [surveyCache.get(key).element];
}

// Bins start at multiples of their interval: of the video's time, or of a camera's local time of day.
function createBins(video) {
  const start = video[0].time, end = video.at(-1).time, isLive = video[0].live;
  const selectedInterval = Number(getElement("interval").value), maxCount = selectedInterval ? MAX_SELECTED_BINS : MAX_AUTO_BINS;
  const interval = BIN_INTERVALS.find((x) => x >= selectedInterval && (end - start) / x < maxCount) ?? BIN_INTERVALS.at(-1);
  const offset = isLive ? 60 * new Date(start * 1000).getTimezoneOffset() : 0;
  const origin = Math.floor((start - offset) / interval) * interval + offset;
  const count = Math.max(Math.floor((end - origin) / interval), 0) + 1;
  const labels = Array.from({ length: count }, (_, index) => formatTime({ time: origin + index * interval, live: isLive }));
  return {
    interval,
    labels: isLive ? labels : labels.map((label) => label.replace(/\.0$/, "")),
    getIndex: (time) => Math.min(Math.max(Math.floor((time - origin) / interval), 0), count - 1),
  };
}

const formatInterval = (seconds) => (seconds < 60 ? `${seconds} s` : seconds < 3600 ? `${seconds / 60} min` : `${seconds / 3600} h`);
const getClassColor = (name) => classes.find((x) => x.name === name)?.color ?? "gray";
const sumValues = (values) => values.reduce((a, b) => a + b, 0);
const sortByKey = (map) => [...map].sort(([a], [b]) => a.localeCompare(b));

function createLineCounts(name, crossings, bins) {
  const summary = `${formatCount(crossings.length, "crossing")}, in bins of ${formatInterval(bins.interval)}`;
  const section = createElement("section", {}, createElement("h2", {}, createSpan("clipped", name), createSpan("muted", summary)));
  const directions = sortByKey(Map.groupBy(crossings, (x) => x.direction)).map(([direction, ofDirection]) => {
    const series = sortByKey(Map.groupBy(ofDirection, (x) => x.name)).map(([className, ofClass]) => {
      const counts = bins.labels.map(() => 0);
      for (const { time } of ofClass) counts[bins.getIndex(time)]++;
      return { className, counts, speeds: ofClass.map((x) => x.speed).filter((speed) => speed !== null) };
    });
    return { direction, series, totals: bins.labels.map((_, index) => sumValues(series.map((x) => x.counts[index]))) };
  });
  if (directions.length) section.append(createCountCharts(directions, bins), createCountTable(directions, bins));
  return section;
}

// One stacked bar chart for each direction, on a common scale
function createCountCharts(directions, bins) {
  const maxCount = Math.max(...directions.flatMap((x) => x.totals)), charts = createElement("div", { className: "charts" });
  for (const { direction, series } of directions) {
    const chart = createShape("svg", {
      viewBox: `0 0 ${bins.labels.length} ${maxCount}`, preserveAspectRatio: "none", role: "img", "aria-label": `Crossings ${direction} over time`,
    });
    bins.labels.forEach((label, index) => {
      let y = maxCount;
      for (const { className, counts } of series.filter((x) => x.counts[index])) {
        y -= counts[index];
        const title = createShape("title", {}, `${label}: ${counts[index]} ${className} ${direction}`);
        chart.append(createShape("rect", { x: index + 0.05, y, width: 0.9, height: counts[index], fill: getClassColor(className) }, title));
      }
    });
    charts.append(createSpan("", direction), chart);
  }
  const ends = [bins.labels[0], `full height: ${maxCount}`, bins.labels.at(-1)];
  charts.append(createSpan("ends muted", ...ends.map((text) => createSpan("", text))));
  return charts;
}

function createCountTable(directions, bins) {
  const series = directions.flatMap((x) => x.series);
  const createHeading = (text, properties) => createElement("th", properties, text);
  const createRow = (label, values) => createElement("tr", {}, createHeading(label, { scope: "row" }), ...values.map((x) => createElement("td", {}, x)));
  const appendTotal = (counts) => [...counts, sumValues(counts)].map(String);
  const classHeadings = series.map(({ className }) => {
    const heading = createHeading(className, { scope: "col", className: "swatch" });
    heading.style.setProperty("--color", getClassColor(className));
    return heading;
  });
  const directionHeadings = directions.map((x) => createHeading(x.direction, { colSpan: x.series.length, className: "group" }));
  const head = createElement("thead", {},
    createElement("tr", {}, createHeading("From", { rowSpan: 2 }), ...directionHeadings, createHeading("All", { rowSpan: 2 })),
    createElement("tr", {}, ...classHeadings));
  const body = createElement("tbody", {}, ...bins.labels.map((label, index) => createRow(label, appendTotal(series.map((x) => x.counts[index])))));
  const foot = createElement("tfoot", {}, createRow("Total", appendTotal(series.map((x) => sumValues(x.counts)))));
  const speeds = [...series.map((x) => x.speeds), series.flatMap((x) => x.speeds)];
  if (speeds.at(-1).length) foot.append(createRow("Mean km/h", speeds.map((x) => (x.length ? (sumValues(x) / x.length).toFixed(1) : ""))));
  return createElement("div", { className: "scrollable", tabIndex: 0 }, createElement("table", {}, head, body, foot));
}

// Returns how many of `paths` pass near each cell of a grid. A track counts once in a cell, however long it stays.
function countTracksByCell(paths, width, height) {
  const counts = new Uint32Array(width * height), lastPathIndex = new Int32Array(width * height).fill(-1);
  const radius = HEAT_RADIUS_CELLS;
  paths.forEach(([, ...values], pathIndex) => {
    const getPoint = (index) => [(values[index] * width) / PATH_SCALE, (values[index + 1] * height) / PATH_SCALE];
    for (let index = 0; index < values.length; index += 2) {
      const [x1, y1] = getPoint(Math.max(index - 2, 0)), [x2, y2] = getPoint(index);
      const stepCount = Math.max(Math.ceil(Math.hypot(x2 - x1, y2 - y1)), 1);
      for (let step = 1; step <= stepCount; step++) {
        const centerX = Math.floor(x1 + ((x2 - x1) * step) / stepCount), centerY = Math.floor(y1 + ((y2 - y1) * step) / stepCount);
        for (let y = Math.max(centerY - radius, 0); y <= Math.min(centerY + radius, height - 1); y++) {
          for (let x = Math.max(centerX - radius, 0); x <= Math.min(centerX + radius, width - 1); x++) {
            const cell = y * width + x;
            if (lastPathIndex[cell] === pathIndex || (x - centerX) ** 2 + (y - centerY) ** 2 > radius ** 2 + 1) continue;
            lastPathIndex[cell] = pathIndex;
            counts[cell]++;
          }
        }
      }
    }
  });
  return counts;
}

function interpolateHeatColor(fraction) {
  const position = fraction * (HEAT_COLORS.length - 1), index = Math.min(Math.floor(position), HEAT_COLORS.length - 2);
  return HEAT_COLORS[index].map((value, channel) => value + (HEAT_COLORS[index + 1][channel] - value) * (position - index));
}

// Draws over the thumbnail with the fewest detections. Returns no element if `video` has no thumbnail.
function createHeatMap(video, paths, lines) {
  const background = findNearest(video.filter((row) => row.picture), (row) => row.found.length);
  if (!background) return [];
  const { size } = background, [width, height] = size.map((side) => Math.ceil((side * HEAT_MAP_CELLS) / Math.max(...size)));
  const counts = countTracksByCell(paths, width, height), maxCount = counts.reduce((a, b) => Math.max(a, b), 2);
  const canvas = createElement("canvas", { width, height, role: "img", ariaLabel: "Heat map of the tracks" }), pixels = new ImageData(width, height);
  counts.forEach((count, cell) => count && pixels.data.set([...interpolateHeatColor((count - 1) / (maxCount - 1)), 190], 4 * cell));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  const overlay = createShape("svg", { viewBox: `0 0 ${size.join(" ")}` }, ...lines.map(({ name, points, isFractional }) => {
    const [x1, y1, x2, y2] = points.map((value, index) => (isFractional ? value * size[index % 2] : value));
    return createShape("line", { x1, y1, x2, y2 }, createShape("title", {}, name));
  }));
  const layers = createElement("div", { className: "layers" }, createElement("img", { src: background.picture, alt: "" }), canvas, overlay);
  layers.style.setProperty("--ratio", size[0] / size[1]);
  const scale = createSpan("scale");
  scale.style.background = `linear-gradient(to right, ${HEAT_COLORS.map((color) => `rgb(${color})`)})`;
  const heading = createElement("h2", {}, "Heat map", createSpan("muted", formatCount(paths.length, "track")));
  const legend = createSpan("ends muted", "1", scale, `${formatCount(maxCount, "track")} through a point`);
  return [createElement("section", { className: "heat-map" }, heading, layers, legend)];
}
