// The server draws the preview, so it shows every task and image format. Names are only ever set as text.

const getElement = (id) => document.getElementById(id);
const form = getElement("options");
const preview = getElement("preview");
const defaults = {};
let authorizationArgument = "";
let imageFile = null;
let activeRequest = null;

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const getInputValue = (input) => (input.type === "checkbox" ? input.checked : input.valueAsNumber);

function setStatus(text, isError = false) {
  getElement("status").textContent = text;
  getElement("status").classList.toggle("error", isError);
}

// Only changed controls become parameters, since an explicit iou_thres turns NMS on for a model that needs none.
function buildUrl() {
  const url = new URL("v1/detect", location.href);
  for (const input of form.querySelectorAll("input")) {
    if (getInputValue(input) !== defaults[input.name]) url.searchParams.set(input.name, getInputValue(input));
  }
  return url;
}

async function postImage(url, mediaType, signal) {
  const response = await fetch(url, { method: "POST", body: imageFile, headers: { Accept: mediaType }, signal });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

function renderDetections(detections) {
  const body = getElement("detections");
  body.replaceChildren();
  body.parentElement.hidden = !detections.length;
  for (const { name, confidence, box } of detections) {
    const row = body.insertRow();
    for (const text of [name, confidence.toFixed(2), box.map(Math.round).join(", ")]) row.insertCell().textContent = text;
  }
}

async function updateResult() {
  const url = buildUrl();
  for (const input of form.querySelectorAll("[type=range]")) input.previousElementSibling.value = input.valueAsNumber.toFixed(2);
  const path = quoteForShell(`@./${imageFile?.name ?? "photo.jpg"}`);
  getElement("command").textContent = `curl ${authorizationArgument}--data-binary ${path} ${quoteForShell(url.href)}`;
  if (!imageFile) return;
  activeRequest?.abort();
  const { signal } = (activeRequest = new AbortController());
  try {
    const [result, bitmap] = await Promise.all([
      postImage(url, "application/json", signal).then((response) => response.json()),
      postImage(url, "image/jpeg", signal).then(async (response) => createImageBitmap(await response.blob())),
    ]);
    if (signal.aborted) return;
    Object.assign(preview, { width: bitmap.width, height: bitmap.height, hidden: false });
    preview.getContext("2d").drawImage(bitmap, 0, 0);
    bitmap.close();
    renderDetections(result.detections);
    const count = result.detections.length;
    setStatus(result.error ?? `${count} detection${count === 1 ? "" : "s"}`, Boolean(result.error));
  } catch (error) {
    if (signal.aborted) return;
    preview.hidden = true;
    renderDetections([]);
    setStatus(`${imageFile.name}: ${error.message}`, true);
  }
}

function selectFile(files) {
  if (!files.length) return;
  imageFile = files[0];
  updateResult();
}

const schema = await (await fetch("openapi.json")).json();
getElement("model").textContent = `${schema.info["x-model"]} · ${schema.info["x-task"]}`;
if (schema.security.length) authorizationArgument = `-H "Authorization: Bearer $${schema.info["x-token-variable"]}" `;
for (const parameter of schema.paths["/v1/detect"].post.parameters) {
  const input = form.elements[parameter.name];
  if (!input) continue;
  input[input.type === "checkbox" ? "checked" : "value"] = parameter.schema.default ?? 1;
  defaults[input.name] = getInputValue(input);
}
for (const label of form.querySelectorAll(".nms")) label.hidden = schema.info["x-task"] === "classify";
form.addEventListener("input", updateResult);
getElement("file").addEventListener("change", (event) => selectFile(event.target.files));
addEventListener("paste", (event) => selectFile(event.clipboardData.files));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  selectFile(event.dataTransfer.files);
});
form.hidden = false;
updateResult();
selectFile(getElement("file").files);
