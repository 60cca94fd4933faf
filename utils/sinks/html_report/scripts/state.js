// The controls' values live in the URL's fragment, so they survive a reload, Back and a bookmark.
const CONTROL_DEFAULTS = { confidence: String(minThreshold), order: "doubtful", show: "all", search: "", interval: "0" };
const SAVE_DELAY_MS = 100; // browsers limit how often a page may write its history
let saveTimer = 0;

function serializeSettings() {
  const parameters = new URLSearchParams();
  for (const [id, value] of Object.entries(CONTROL_DEFAULTS)) {
    if (getElement(id).value !== value) parameters.set(id, getElement(id).value);
  }
  for (const category of classes) if (!category.selected) parameters.append("hide", category.name);
  if (getElement("earlier").checked) parameters.set("earlier", 1);
  if (pageIndex) parameters.set("page", pageIndex + 1);
  if (videoLimit > INITIAL_VIDEO_LIMIT) parameters.set("videos", videoLimit);
  return parameters;
}

// Opening the viewer adds a history entry, so Back closes it.
function saveState() {
  clearTimeout(saveTimer);
  const parameters = serializeSettings(), wasOpen = new URLSearchParams(location.hash.slice(1)).has("picture");
  if (viewer?.fromTimeline) parameters.set("timeline", 1);
  if (viewer) parameters.set("picture", viewer.row.picture);
  if (String(parameters) === location.hash.slice(1)) return;
  if (viewer && !wasOpen) history.pushState({ openedViewer: true }, "", `#${parameters}`);
  else history.replaceState(viewer && history.state, "", `#${parameters}`);
}

function scheduleSave() {
  clearTimeout(saveTimer);
  saveTimer = setTimeout(saveState, SAVE_DELAY_MS);
}

function dismissViewer() {
  if (history.state?.openedViewer) return history.back(); // and `restoreState` closes it
  closeViewer();
  saveState();
}

function restoreState(isFirstRender) {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const thumbnailPath = parameters.get("picture"), fromTimeline = parameters.has("timeline");
  parameters.delete("picture");
  parameters.delete("timeline");
  if (isFirstRender || String(parameters) !== String(serializeSettings())) {
    for (const [id, value] of Object.entries(CONTROL_DEFAULTS)) {
      getElement(id).value = parameters.get(id) ?? value;
      if (!getElement(id).value) getElement(id).value = value; // no such option
    }
    for (const category of classes) category.selected = category.checkbox.checked = !parameters.has("hide", category.name);
    getElement("earlier").checked = parameters.has("earlier") && earlierSources.size > 0;
    videoLimit = Math.max(parseInt(parameters.get("videos")) || 0, INITIAL_VIDEO_LIMIT);
    renderScope((parseInt(parameters.get("page")) || 1) - 1);
  }
  const row = thumbnailPath && frames.find((frame) => frame.picture === thumbnailPath);
  if (row) openViewer(row, fromTimeline && "time" in row);
  else closeViewer();
}
