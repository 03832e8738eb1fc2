// Server-provided strings are inserted only as text, never as HTML.
import { indexClasses } from "./search.js";
import { createClient, HttpError, sleep } from "./server.js";

const $ = (id) => document.getElementById(id);
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const MAX_CONCURRENT_REQUESTS = 4;
const POLL_INTERVAL_MS = 5000;
const MAX_GRID_RESTARTS = 3; // a grid restarts if a live update replaces its model
const MAX_SEED = 2 ** 32 - 1;
const REPLACED_MESSAGE = "The model has been replaced.";

let info; // the /info response of the model shown in the form
let classIndex; // its search index, or undefined while another model loads
let selectedClass; // { id, name }
let detailModel; // info of the model that generated the image in the dialog
let gridModel; // info of the model that generated the grid
let unauthorizedAction = restoreFromUrl; // retried once an API key is entered
let taskController = new AbortController(); // aborts the latest user action

// A server error is displayed until the server responds normally again.
const messages = { requestError: "", serverError: "", waitReason: "" };
function setMessages(updates) {
  Object.assign(messages, updates);
  $("error").textContent = messages.waitReason || messages.serverError || messages.requestError;
}
const sendRequest = createClient(
  () => $("key").value.trim(),
  (waitReason) => setMessages({ waitReason }),
);

function reportError(error, signal) {
  if (signal.aborted) return;
  if (error.status === 401 && $("key-form").hidden) {
    $("key-form").hidden = false;
    $("key").focus();
  }
  const isRequestError = [undefined, 422, 500].includes(error.status);
  setMessages(isRequestError ? { requestError: error.message } : { serverError: error.message });
}

// Returns an event handler that aborts the current task, runs `action`, then polls for model updates.
function createTaskHandler(action) {
  return async (event) => {
    event?.preventDefault();
    taskController.abort();
    const { signal } = (taskController = new AbortController());
    setMessages({ requestError: "", serverError: "" });
    $("key-form").hidden ||= Boolean(info && event?.target === $("key-form"));
    const reloadModel = (signal) => loadModel($("model").value, signal);
    const runStep = (step) =>
      step(signal).catch((error) => {
        if (error.status === 401) unauthorizedAction = step;
        reportError(error, signal);
      });
    await runStep(action);
    while (!signal.aborted && $("key-form").hidden) {
      await sleep(POLL_INTERVAL_MS, signal).catch(() => {});
      if (!signal.aborted && !document.hidden) await runStep(info ? reloadModel : action);
    }
  };
}

// Shows `model` in the form. If it is not served, reports that and shows the default model.
async function loadModel(model, signal) {
  const fetchJson = async (path) => JSON.parse(await (await sendRequest(path, { signal })).body.text());
  const fetchInfo = (name) => fetchJson(`info?${new URLSearchParams({ model: name })}`);
  let newInfo = model && (await fetchInfo(model).catch(ignoreStatus(422)));
  if (!newInfo) {
    const { models } = await fetchJson("models");
    newInfo = await fetchInfo(models.includes("meanflow") ? "meanflow" : models[0]);
    if (model) setMessages({ requestError: `This server has no model ${model}. Showing ${newInfo.name}.` });
  }
  signal.throwIfAborted();
  setMessages({ serverError: "" });
  showModel(newInfo);
}

const ignoreStatus = (status) => (error) => {
  if (error.status !== status) throw error;
};
const isSameModel = (a, b) => a?.name === b.name && a.fingerprint === b.fingerprint;

// Maps a class of an earlier export to its current ID: the same ID if that still has the name,
// otherwise the only class with the name, otherwise undefined.
function findSameClass({ id, name }) {
  if (info.class_names[id] === name) return id;
  const firstId = info.class_names.indexOf(name);
  return firstId >= 0 && firstId === info.class_names.lastIndexOf(name) ? firstId : undefined;
}

function showModel(newInfo) {
  const previousInfo = info;
  info = newInfo;
  if (String(previousInfo?.models) !== String(info.models)) {
    $("model").replaceChildren(...info.models.map((name) => new Option(name, name)));
  }
  $("model").value = info.name;
  $("key-form").hidden = true;
  $("generate-form").hidden = false;
  if (classIndex && isSameModel(previousInfo, info)) return;
  const [height, width] = info.image_shape;
  $("model-info").textContent =
    `${info.description}, ${width}×${height}, ${info.engine} ${info.precision} ` +
    `on ${info.device}, fingerprint ${info.fingerprint}`;
  $("search-field").hidden = $("class-field").hidden = info.num_classes === 1;
  const wasReplaced = Boolean(classIndex) && previousInfo.name === info.name;
  classIndex = indexClasses(info.class_names);
  const previousClass = selectedClass;
  const id = previousClass && findSameClass(previousClass);
  const matches = classIndex.search($("search").value);
  if (id === undefined ? !matches.length : !matches.includes(id)) $("search").value = "";
  renderClassOptions(id);
  if (wasReplaced && previousClass && id === undefined) {
    setMessages({
      requestError: `${REPLACED_MESSAGE} It has no class ${previousClass.name}. Select another class.`,
    });
  }
  $("grid-title").classList.toggle("replaced", Boolean(gridModel) && !isSameModel(gridModel, info));
  showDetailState();
}

// Lists the classes that match the search, and selects `selectedId` or else the best match.
function renderClassOptions(selectedId) {
  const matches = classIndex?.search(info.num_classes === 1 ? "" : $("search").value) ?? [];
  const options = matches.map((id) => new Option(`${info.class_names[id]} (${id})`, id));
  const placeholder = new Option(classIndex ? "No class matches" : "Loading…", "");
  $("class").replaceChildren(...(options.length ? options : [placeholder]));
  if (matches.includes(selectedId)) $("class").value = selectedId;
  if (classIndex) saveSelectedClass();
}

function saveSelectedClass() {
  const id = Number($("class").value);
  selectedClass = $("class").value === "" ? undefined : { id, name: info.class_names[id] };
}

// Returns the class ID that the page's URL specifies. Digits are an ID, as in the API's query string.
function resolveUrlClass(query) {
  const [text, name] = [query.get("class"), query.get("class_name")];
  const isNumber = /^[0-9]+$/.test(text);
  let ids = isNumber ? [Number(text)].filter((id) => id < info.num_classes) : classIndex.lookUp(text);
  if (name !== null) ids = [findSameClass({ id: Number(text), name })].filter((id) => id >= 0);
  if (ids.length > 1) throw new Error(`${info.name} has several classes named ${text}: ${ids.join(", ")}.`);
  if (!ids.length) throw new Error(`${info.name} has no class ${name ?? text}.`);
  return ids[0];
}

function clearGrid() {
  $("detail").close(); // the dialog's object URL is revoked below
  for (const image of $("grid").querySelectorAll("img")) URL.revokeObjectURL(image.src);
  $("grid").replaceChildren();
  $("grid-title").textContent = "";
  $("grid-title").classList.remove("replaced");
  gridModel = undefined;
}

// Stores the parameters that reproduce the grid in the URL. The API key is never included.
function updateUrl(fields, replaceHistory) {
  const url = `?${new URLSearchParams(fields)}`;
  history[replaceHistory || url === location.search ? "replaceState" : "pushState"](null, "", url);
}

async function restoreFromUrl(signal) {
  const query = new URLSearchParams(location.search);
  clearGrid();
  for (const name of ["seed", "count"]) $(name).value = query.get(name) ?? $(name).defaultValue;
  $("search").value = "";
  selectedClass = undefined;
  await loadModel(query.get("model"), signal);
  renderClassOptions();
  $(info.num_classes === 1 ? "seed" : "search").focus();
  if (!query.has("class") || (query.has("model") && query.get("model") !== info.name)) return;
  renderClassOptions(resolveUrlClass(query));
  if ($("generate-form").reportValidity()) await generateGrid(signal, true);
}

async function switchModel(signal) {
  const model = $("model").value;
  clearGrid();
  $("model-info").textContent = "";
  classIndex = undefined;
  renderClassOptions();
  updateUrl({ model, seed: $("seed").value, count: $("count").value });
  await loadModel(model, signal);
}

async function submitForm(signal) {
  if (!classIndex) await loadModel($("model").value, signal);
  await generateGrid(signal, false);
}

// Fills the grid, and restarts with the new model if a live update replaces it.
async function generateGrid(signal, replaceHistory) {
  for (let restartCount = 0; ; restartCount++) {
    if ($("class").value === "") throw new Error(`No class matches “${$("search").value}”.`);
    const [className, controller] = [selectedClass.name, new AbortController()];
    try {
      return await fillGrid(AbortSignal.any([signal, controller.signal]), replaceHistory || restartCount > 0);
    } catch (error) {
      controller.abort();
      if (signal.aborted || error.status !== 422) throw error;
      clearGrid();
      await loadModel(info.name, signal);
      if (selectedClass?.name !== className) throw new Error(`${REPLACED_MESSAGE} Select another class.`);
      if (restartCount === MAX_GRID_RESTARTS) throw error;
    }
  }
}

async function fillGrid(signal, replaceHistory) {
  const [firstSeed, class_id] = [$("seed").valueAsNumber, Number($("class").value)];
  const count = Math.min($("count").valueAsNumber, MAX_SEED - firstSeed + 1);
  clearGrid();
  gridModel = info;
  // A later export may renumber the classes, so the URL also stores the class name.
  const fields = { class: class_id, class_name: info.class_names[class_id], seed: firstSeed, count };
  updateUrl({ model: info.name, ...fields }, replaceHistory);
  $("grid-title").textContent =
    `${info.class_names[class_id]}, generated by ${info.name} with the fingerprint ${info.fingerprint}`;
  document.body.classList.toggle("pixelated", info.image_shape[1] <= 64);
  const cells = Array.from({ length: count }, (_, i) =>
    createCell({ model: info.name, class_id, seed: firstSeed + i }),
  );
  $("grid").replaceChildren(...cells.map(({ item }) => item));
  const runWorker = async () => {
    while (cells.length) await cells.shift().loadImage(signal);
  };
  await Promise.all(Array.from({ length: MAX_CONCURRENT_REQUESTS }, runWorker));
}

function createCell(body) {
  const title = `${info.class_names[body.class_id]}, seed ${body.seed}`;
  const fingerprint = info.fingerprint;
  const [item, button] = [createElement("li"), createElement("button", { disabled: true })];
  const [placeholder, caption] = [createElement("span", { className: "placeholder" }), createElement("span")];
  caption.textContent = `Seed ${body.seed}`;
  button.append(placeholder, caption);
  item.append(button);

  async function loadImage(signal) {
    try {
      const result = await sendRequest("generate", { method: "POST", body: JSON.stringify(body), signal });
      if (result.response.headers.get("X-Model-Fingerprint") !== fingerprint) {
        throw new HttpError(422, `${REPLACED_MESSAGE} Try again in a moment.`);
      }
      const src = URL.createObjectURL(result.body);
      placeholder.replaceWith(createElement("img", { src, alt: title }));
      caption.textContent += ` · ${Math.round(result.latencyMs)} ms`;
      Object.assign(button, { disabled: false, onclick: () => showDetail(title, src, body) });
    } catch (error) {
      if (error.status !== 500) throw error; // any other error fails the entire grid
      caption.textContent += " failed";
      reportError(error, signal);
    }
  }
  return { item, loadImage };
}

function showDetail(title, src, body) {
  const quoteForShell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const fileName = `class${body.class_id}_seed${body.seed}.png`;
  const authOption = $("key").value ? ' -H "Authorization: Bearer $MEANFLOW_API_KEY"' : "";
  const url = new URL("generate", location.href).href;
  $("curl").value =
    `curl -f ${quoteForShell(url)}${authOption} -d ${quoteForShell(JSON.stringify(body))} -o ${fileName}`;
  $("title").textContent = title;
  $("copy-status").textContent = "";
  Object.assign($("detail-image"), { src, alt: title });
  Object.assign($("download"), { href: src, download: fileName });
  detailModel = gridModel;
  showDetailState();
  $("detail").showModal();
}

function showDetailState() {
  const isReplaced = Boolean(detailModel) && !isSameModel(detailModel, info);
  $("replaced-notice").textContent = isReplaced ? `${REPLACED_MESSAGE} It no longer generates this image.` : "";
  $("curl-field").hidden = $("copy").hidden = isReplaced;
}

$("copy").onclick = () => {
  // navigator.clipboard is unavailable over plain HTTP, which is typical for a server on a LAN.
  $("curl").select();
  $("copy-status").textContent = document.execCommand("copy") ? "Copied." : "Copy the selected command.";
  $("copy").focus();
};
$("key-form").onsubmit = (event) => createTaskHandler(unauthorizedAction)(event);
window.onpopstate = createTaskHandler(restoreFromUrl);
$("generate-form").onsubmit = createTaskHandler(submitForm);
$("model").onchange = createTaskHandler(switchModel);
$("class").onchange = () => {
  setMessages({ requestError: "" });
  saveSelectedClass();
};
$("search").oninput = () => {
  setMessages({ requestError: "" });
  renderClassOptions();
};
createTaskHandler(restoreFromUrl)();
