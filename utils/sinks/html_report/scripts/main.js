// Rendering the page from the controls. This script comes last.
const PAGE_SIZE = 60, INITIAL_VIDEO_LIMIT = 3;
const STATUS_MESSAGES = {
  running: "This run was still going when the page was written, so later results are missing.",
  stopped: "This run was stopped before its end, so results are missing. Repeat it with --resume to finish it.",
  failed: "This run ended with an error, so results may be missing.",
};
// `doubtful` sorts by ascending top confidence, then images without detections by descending top confidence.
const COMPARATORS = {
  doubtful: (a, b) => !a.count - !b.count || (a.count ? a.best - b.best : b.best - a.best),
  confident: (a, b) => b.best - a.best,
  crowded: (a, b) => b.count - a.count,
  listed: () => 0,
  errors: (a, b) => b.errorCount - a.errorCount,
  name: (a, b) => a.source.localeCompare(b.source),
};
let gridRows = [], pageIndex = 0, videoLimit = INITIAL_VIDEO_LIMIT, imageCount = 0;

function renderScope(initialPageIndex = 0) {
  selectRows();
  imageCount = frames.filter((row) => !("time" in row)).length;
  const counts = [imageCount && formatCount(imageCount, "image"), videos.size && formatCount(videos.size, "video")];
  getElement("about").textContent = [...counts, !getElement("earlier").checked && run.model].filter(Boolean).join(" · ");
  const details = Object.assign(getElement("failed"), { hidden: !failures.size, open: failures.size <= 3 });
  details.firstElementChild.textContent = `${formatCount(failures.size, "file")} failed`;
  details.lastElementChild.replaceChildren();
  for (const [source, error] of failures) {
    details.lastElementChild.append(createElement("li", {}, source, createSpan("muted", `: ${error}`)));
  }
  renderResults(initialPageIndex);
}

function renderResults(initialPageIndex = 0) {
  const { detectionCount, nonemptyCount, histogram } = countDetections();
  const occupied = formatCount(nonemptyCount, videos.size ? "frame" : "image") + (videos.size && imageCount ? " and images" : "");
  const emptyCount = (frames.length - nonemptyCount).toLocaleString("en");
  getElement("counts").textContent = run.isValidation
    ? describeErrorCounts()
    : `${formatCount(detectionCount, "detection")} in ${occupied}, and ${emptyCount} with none`;
  getElement("threshold").value = (getSliderValue() / 100).toFixed(2);
  if (!run.isValidation) {
    getElement("command").textContent = buildCommand();
    getElement("notes").replaceChildren(...createParagraphs(listCommandNotes(explainCountDifference())));
  }
  for (const category of classes) category.output.value = category.count.toLocaleString("en");
  renderHistogram(histogram);
  renderVideos();
  renderGrid(initialPageIndex);
}

function renderHistogram(counts) {
  const maxCount = Math.max(...counts, 1), firstKept = getSliderValue();
  getElement("histogram").replaceChildren(...counts.slice(minThreshold).map((count, index) => {
    const bin = minThreshold + index, height = count && Math.max(count / maxCount, 0.02);
    const title = createShape("title", {}, `${formatCount(count, "detection")} just above ${formatConfidence(10 * bin)}`);
    return createShape("rect", { x: bin, y: 1 - height, width: 0.85, height, class: bin >= firstKept ? "kept" : "" }, title);
  }));
}

function renderVideos() {
  getElement("videos").replaceChildren(...[...videos.values()].slice(0, videoLimit).map((video) => {
    const heading = createElement("h2", { title: video[0].source }, createSpan("clipped", video[0].name ?? video[0].source));
    heading.append(createSpan("muted", formatCount(video.length, "frame")));
    return createElement("div", { className: "video" }, heading, createTimeline(video), ...createSurvey(video));
  }));
  getElement("more-videos").hidden = videoLimit >= videos.size;
}

function renderGrid(initialPageIndex = 0) {
  const show = getElement("show").value, search = getElement("search").value.toLowerCase();
  if (run.isValidation) gridRows = selectValidationRows();
  else gridRows = frames.filter((row) => row.picture && (show === "all" || (show === "found") === row.count > 0));
  if (search) gridRows = gridRows.filter((row) => row.name.toLowerCase().includes(search));
  gridRows.sort(COMPARATORS[getElement("order").value]);
  renderPage(initialPageIndex);
}

function renderPage(index) {
  pageIndex = Math.max(Math.min(index, Math.ceil(gridRows.length / PAGE_SIZE) - 1), 0);
  const start = pageIndex * PAGE_SIZE, thumbnailRows = gridRows.slice(start, start + PAGE_SIZE);
  const range = `${(start + 1).toLocaleString("en")}–${(start + thumbnailRows.length).toLocaleString("en")} of `;
  getElement("range").textContent = (thumbnailRows.length ? range : "") + formatCount(gridRows.length, "picture");
  getElement("previous-page").disabled = !pageIndex;
  getElement("next-page").disabled = start + PAGE_SIZE >= gridRows.length;
  getElement("grid").replaceChildren(...thumbnailRows.map((row) => createCard(row, () => openViewer(row, false))));
  window.scrollBy(0, Math.min(getElement("grid").getBoundingClientRect().top - 60, 0));
}

function selectClasses(predicate) {
  for (const category of classes) category.selected = category.checkbox.checked = predicate(category);
  renderResults();
}

function createControls() {
  document.title = `${(getElement("title").textContent = run.title)} · lookonce`;
  const isLiveStop = run.status === "stopped" && run.isLive; // a live run always ends with a stop
  const periodMessage = run.isPeriod && "This page covers one --roll-over period, not the whole run.";
  getElement("status").append(...createParagraphs([periodMessage || (!isLiveStop && STATUS_MESSAGES[run.status])]));
  getElement("interval").parentElement.hidden = !rows.some((row) => row.crossings);
  getElement("earlier").parentElement.hidden = !earlierSources.size;
  getElement("earlier").after(`Include ${formatCount(earlierSources.size, "input")} from earlier runs with other sources or settings`);
  getElement("lowest").textContent = formatConfidence(10 * minThreshold);
  getElement("histogram").setAttribute("viewBox", `${minThreshold} 0 ${Math.max(100 - minThreshold, 1)} 1`);
  getElement("confidence").min = minThreshold;
  for (const category of classes) {
    const onchange = () => selectClasses((x) => x.checkbox.checked);
    category.checkbox = createElement("input", { type: "checkbox", autocomplete: "off", onchange });
    category.checkbox.style.accentColor = category.color;
    category.output = createElement("output");
    const children = [category.checkbox, createSpan("clipped", category.name), category.output];
    getElement("classes").append(createElement("label", { title: category.name }, ...children));
  }
}

function bindEvents() {
  getElement("confidence").oninput = () => renderResults();
  getElement("interval").onchange = renderVideos;
  getElement("earlier").onchange = () => renderScope();
  getElement("all").onclick = () => selectClasses(() => true);
  getElement("none").onclick = () => selectClasses(() => false);
  getElement("order").onchange = getElement("show").onchange = getElement("search").oninput = () => renderGrid();
  getElement("previous-page").onclick = () => renderPage(pageIndex - 1);
  getElement("next-page").onclick = () => renderPage(pageIndex + 1);
  getElement("more-videos").onclick = () => { videoLimit *= 4; renderVideos(); };
  getElement("previous-image").onclick = () => stepViewer(-1);
  getElement("next-image").onclick = () => stepViewer(1);
  getElement("close").onclick = () => getElement("viewer").close();
  getElement("viewer").onclose = () => viewer && !getElement("viewer").open && dismissViewer();
  document.onkeydown = (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (viewer && offset && !event.altKey && !event.metaKey) stepViewer(offset);
  };
  getElement("copy").onclick = () => {
    getSelection().selectAllChildren(getElement("command"));
    navigator.clipboard?.writeText(getElement("command").textContent);
  };
  document.oninput = scheduleSave;
  document.onchange = document.onclick = document.onkeyup = saveState;
  window.onpopstate = () => restoreState(false);
}

createControls();
if (run.isValidation) createValidationControls();
bindEvents();
restoreState(true);
