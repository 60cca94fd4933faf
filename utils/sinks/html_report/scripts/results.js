// The run's results, and which of them the controls select. The scripts are joined into one module, this one first.
// Names reach the page only as text nodes. Confidences are in thousandths.
const getElement = (id) => document.getElementById(id);
const run = JSON.parse(getElement("run").textContent), rows = JSON.parse(getElement("rows").textContent);
const getSourceKey = (row) => row.earlier ?? row.source;
const isEarlier = (row) => row.earlier || (row.live && !run.isLive && !run.isPeriod);
const earlierSources = new Set(rows.filter(isEarlier).map(getSourceKey));
// The slider's minimum, in hundredths
const minThreshold = Math.floor(100 * Math.min(run.threshold, ...run.classes.map((x) => x.threshold ?? 1)) + 1e-6);
const classes = readClasses();
// The rows in scope, which leave out earlier runs' unless those are asked for. `selectRows` sets these.
let frames = [], videos = new Map(), failures = new Map();

// Returns the detected classes, most frequent first, and replaces each detection's name with its class.
function readClasses() {
  const modelClasses = new Map(run.classes.map((x) => [x.name, x])), detected = new Map();
  for (const row of rows) {
    for (const detection of [...(row.found ?? []), ...(row.labels ?? [])]) {
      const name = detection[0];
      if (!detected.has(name)) detected.set(name, { ...modelClasses.get(name), name, total: 0, selected: true });
      (detection[0] = detected.get(name)).total++;
    }
  }
  const sorted = [...detected.values()].sort((a, b) => b.total - a.total);
  sorted.forEach((x, rank) => (x.color = `hsl(${(200 + rank * 137.5) % 360} 90% 58%)`)); // by the golden angle
  return sorted;
}

function selectRows() {
  const scope = getElement("earlier").checked ? rows : rows.filter((row) => !isEarlier(row));
  frames = scope.filter((row) => row.found);
  videos = Map.groupBy(frames.filter((row) => "time" in row), getSourceKey);
  failures = new Map(scope.filter((row) => row.error).map((row) => [row.source, row.error]));
}

const getSliderValue = () => getElement("confidence").valueAsNumber;
// At the slider's minimum, every detection passes, regardless of rounding.
const getCutoff = () => (getSliderValue() > minThreshold && !run.isValidation ? 10 * getSliderValue() : -1);

function filterDetections(row, cutoff = getCutoff()) {
  if (row.context) return row.found; // one side of a comparison, which is already filtered
  return row.found.filter(([category, confidence]) => category.selected && confidence > cutoff);
}

// Sets `count` on each class, and `count` and `best` on each frame. Returns the totals, and a histogram by hundredth.
function countDetections() {
  const cutoff = getCutoff(), histogram = new Array(100).fill(0);
  let detectionCount = 0, nonemptyCount = 0;
  for (const category of classes) category.count = 0;
  for (const row of frames) {
    row.count = row.best = 0;
    for (const detection of row.found) {
      const category = detection[0], confidence = detection[1];
      if (confidence > cutoff) category.count++;
      if (!category.selected) continue;
      histogram[Math.min(Math.max(Math.ceil(confidence / 10) - 1, minThreshold), 99)]++;
      if (confidence > cutoff) row.count++;
      if (confidence > row.best) row.best = confidence;
    }
    detectionCount += row.count;
    nonemptyCount += row.count > 0;
  }
  return { detectionCount, nonemptyCount, histogram };
}
