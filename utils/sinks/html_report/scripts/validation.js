// val.py's page: labels beside predictions. A row's `pairs` are [label index, detection index], with null for none.
const getPairBoxes = (row) => row.pairs.map(([labelIndex, index]) => [row.labels[labelIndex], row.found[index]]);
const getCellKey = (pair) => JSON.stringify(pair.map((box) => box?.[0].name ?? null));
const isErrorPair = ([label, detection]) => label?.[0] !== detection?.[0];
// A wrong class is both a miss of the label's class and a false positive of the predicted class.
const PAIR_FILTERS = {
  all: (pair) => pair.some((box) => box?.[0].selected),
  errors: (pair) => isErrorPair(pair) && PAIR_FILTERS.all(pair),
  misses: (pair) => isErrorPair(pair) && pair[0]?.[0].selected,
  "false-positives": (pair) => isErrorPair(pair) && pair[1]?.[0].selected,
};

// Any value of `filterName` other than those of PAIR_FILTERS is a cell of the confusion matrix.
function filterPairs(row, filterName = getElement("show").value) {
  return getPairBoxes(row).filter(PAIR_FILTERS[filterName] ?? ((pair) => getCellKey(pair) === filterName));
}

const countPairs = (filterName) => frames.reduce((total, row) => total + filterPairs(row, filterName).length, 0);

// Returns a row with the filtered labels as `found`, and one with the filtered predictions. `context` has the rest.
function splitRow(row) {
  const pairs = filterPairs(row);
  return [["Labels", row.labels], ["Predictions", row.found]].map(([caption, boxes], side) => {
    const selected = new Set(pairs.map((pair) => pair[side]).filter(Boolean));
    return { ...row, caption, found: [...selected], context: boxes.filter((box) => !selected.has(box)) };
  });
}

function createComparison(row) {
  return createSpan("comparison", ...splitRow(row).map((side) => {
    const boxCount = side.found.length + side.context.length;
    const summary = !side.context.length ? summarizeRow(side)
      : `${side.found.length} of ${boxCount}${side.found.length ? ` (${summarizeRow(side)})` : " selected"}`;
    const caption = createSpan("clipped caption", createSpan("muted", `${side.caption}: `), summary);
    return createSpan("side", createStage(side), caption);
  }));
}

function describeErrorCounts() {
  const [missCount, falsePositiveCount] = ["misses", "false-positives"].map(countPairs);
  return `${missCount.toLocaleString("en")} ${missCount === 1 ? "miss" : "misses"} and ` +
    `${formatCount(falsePositiveCount, "false positive")} at confidence ${run.threshold.toFixed(2)}, which has the best F1`;
}

function createValidationControls() {
  document.body.classList.add("validation");
  const cells = [...Map.groupBy(rows.flatMap(getPairBoxes), getCellKey).entries()];
  cells.sort(([, a], [, b]) => isErrorPair(b[0]) - isErrorPair(a[0]) || b.length - a.length);
  const cellOptions = cells.map(([key, pairs]) => {
    return new Option(`${JSON.parse(key).map((name) => name ?? "(none)").join(" → ")}: ${pairs.length}`, key);
  });
  getElement("show").replaceChildren(
    new Option("All boxes", "all"),
    new Option("All errors", "errors"),
    new Option("Misses", "misses"),
    new Option("False positives", "false-positives"),
    createElement("optgroup", { label: "Confusion matrix: label → prediction" }, ...cellOptions),
  );
  getElement("order").replaceChildren(new Option("Most errors first", "errors"), new Option("By file name", "name"));
  CONTROL_DEFAULTS.order = "errors";
}

function selectValidationRows() {
  const filterName = getElement("show").value;
  for (const row of frames) row.errorCount = filterPairs(row).filter(isErrorPair).length;
  return frames.filter((row) => row.picture && (filterName === "all" || filterPairs(row).length));
}
