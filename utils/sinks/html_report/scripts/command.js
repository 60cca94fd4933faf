// The command for the selected settings, and where its results can differ from the page's.
function quoteArgument(text) {
  if (run.isWindows) return /^[\w:\\./=-]+$/.test(text) ? text : `"${text}"`;
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`;
}

// Returns the current path of the directory at a relative URL, or null if the page's own URL does not give it.
function findDirectory(relativeUrl) {
  if (location.protocol !== "file:") return null;
  const { host, pathname } = new URL(relativeUrl, location.href);
  try {
    const path = decodeURIComponent(pathname).replace(/(?<=[^:])\/$/, "");
    return host ? `//${host}${path}` : path.replace(/^\/(?=[A-Za-z]:)/, "");
  } catch {
    return null; // the path is not UTF-8
  }
}

const runDirectory = findDirectory("."), projectDirectory = findDirectory("..");
const isClassFiltered = () => classes.some((category) => !category.selected && category.argument);

function buildCommand() {
  const threshold = getSliderValue() / 100, parts = [run.command];
  if (run.replays) parts.push("--replay", quoteArgument(runDirectory ?? "."));
  parts.push("--project", quoteArgument(runDirectory ? projectDirectory : ".."));
  parts.push("--conf-thres", Math.max(run.threshold, threshold));
  const overrides = run.classes.filter((x) => x.threshold !== null);
  if (overrides.length) parts.push("--per-class-conf");
  for (const category of overrides) parts.push(`${category.argument}=${Math.max(category.threshold, threshold)}`);
  if (!isClassFiltered()) return [...parts, run.filter].join(" ").trim();
  const selected = classes.filter((x) => x.selected && x.argument).map((x) => x.argument);
  return selected.length ? [...parts, run.blur, "--classes", ...selected].filter(Boolean).join(" ") : "# Choose a class.";
}

// The page filters the run's final detections, while the command filters before suppression. Returns why that can
// give other counts with the selected settings, or null if it cannot.
function explainCountDifference() {
  const cutoff = getCutoff();
  if (cutoff >= 0 && run.thresholdEffect) return run.thresholdEffect;
  if (!isClassFiltered()) return null;
  const isStillCapped = (row) => row.capped && row.found.every(([, confidence]) => confidence > cutoff);
  return run.classFilterEffect ?? (frames.some(isStillCapped) ? "other boxes fill the room left under --max-det" : null);
}

function listCommandNotes(countDifference) {
  const isMoved = runDirectory && run.directory.replaceAll("\\", "/") !== runDirectory;
  return [
    countDifference && `The counts are this run's. The command's can differ, since ${countDifference}.`,
    getElement("earlier").checked && "The counts include the earlier runs, which the command does not repeat.",
    !runDirectory && "Run it in the directory that holds this page.",
    isMoved && `This run was saved in ${run.directory}. If its inputs or weights have moved, give their new paths.`,
  ];
}
