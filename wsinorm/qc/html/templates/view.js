"use strict";

const TILE_SIZE = 256;
// Bokeh selects the zoom whose pixels are at least as large as the screen's. A smaller tile size selects a finer one.
const TILE_SCREEN_SIZE = 160 / Math.min(devicePixelRatio, 2);
const MIN_DOWNSAMPLE = 1 / 8;
const MAX_SCALE_BAR_WIDTH = 160;
const KEY_PAN_PIXELS = 100;
const KEY_ZOOM_FACTOR = 1.5;
const SAVE_DELAY_MILLISECONDS = 150;
// The form's fields. The URL fragment stores them under the same names.
const STATIC_SELECT_NAMES = ["slide", "reference", "method"];
const SELECT_NAMES = [...STATIC_SELECT_NAMES, "output"];
const CHECKBOX_NAMES = ["flip", "survey"];

const getElement = (id) => document.getElementById(id);
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

const token = new URLSearchParams(location.search).get("token");
const form = document.forms[0];
const paneContainer = getElement("panes");
const beforePane = createPane("before");
const afterPane = createPane("after");

// The center (x, y) in level-0 pixels, and the downsample: level-0 pixels per screen pixel.
let viewport = null;
// The server's description of the current slide, plus its name.
let slide = null;
// The output that the user last selected, or "" for live normalization. A slide that lacks it shows its first.
let requestedOutput = null;
// Incremented by each update, so that the response to an older one is discarded.
let latestUpdateId = 0;
let saveTimer = 0;
// The latest event of each pressed pointer, by ID.
const activePointers = new Map();

// Requests

function buildUrl(endpoint, parameters) {
  return `${endpoint}?${new URLSearchParams({ token, ...parameters })}`;
}

async function fetchJson(endpoint, parameters) {
  try {
    const response = await fetch(buildUrl(endpoint, parameters));
    return await response.json();
  } catch {
    return { error: "The viewer has stopped. Run wsinorm view again, and open the URL that it prints." };
  }
}

// Rendering

function createPane(id) {
  const element = getElement(id);
  const plot = new Bokeh.Plot({
    x_range: new Bokeh.Range1d({ start: 0, end: 1 }),
    y_range: new Bokeh.Range1d({ start: 0, end: 1 }),
    toolbar_location: null,
    min_border: 0,
    outline_line_color: null,
    sizing_mode: "stretch_both",
    lod_threshold: null,
  });
  Bokeh.Plotting.show(plot, element.querySelector(".canvas"));
  return { plot, element, tileUrl: "" };
}

function createTileRenderer(tileUrl) {
  const worldSize = TILE_SIZE * 2 ** slide.max_zoom;
  const tileSource = new Bokeh.WMTSTileSource({
    url: `${tileUrl}&z={Z}&x={X}&y={Y}`,
    tile_size: TILE_SCREEN_SIZE,
    initial_resolution: worldSize / TILE_SCREEN_SIZE,
    x_origin_offset: 0,
    y_origin_offset: worldSize,
    min_zoom: 0,
    max_zoom: slide.max_zoom,
    wrap_around: false,
  });
  return new Bokeh.TileRenderer({ tile_source: tileSource });
}

/** Show the tiles that `parameters` select in `pane`, or clear it if they are null. */
function setLayer(pane, parameters) {
  const tileUrl = parameters && buildUrl("tile", { slide: form.slide.value, ...parameters });
  if (tileUrl === pane.tileUrl) return;
  pane.tileUrl = tileUrl;
  pane.plot.renderers = tileUrl ? [createTileRenderer(tileUrl)] : [];
  renderViewport();
}

function renderViewport() {
  if (!slide || !viewport) return;
  for (const { plot, element } of [beforePane, afterPane]) {
    const halfWidth = (element.clientWidth * viewport.downsample) / 2;
    const halfHeight = (element.clientHeight * viewport.downsample) / 2;
    plot.x_range.setv({ start: viewport.x - halfWidth, end: viewport.x + halfWidth });
    // Bokeh's y axis points up.
    plot.y_range.setv({ start: -viewport.y - halfHeight, end: -viewport.y + halfHeight });
    renderScaleBar(element.querySelector(".bar"));
  }
  clearTimeout(saveTimer);
  saveTimer = setTimeout(saveState, SAVE_DELAY_MILLISECONDS);
}

/** Show the largest length that fits and is 1, 2 or 5 times a power of ten. */
function renderScaleBar(element) {
  const maxLength = MAX_SCALE_BAR_WIDTH * viewport.downsample * (slide.mpp ?? 1);
  const magnitude = 10 ** Math.floor(Math.log10(maxLength));
  const length = magnitude * [5, 2, 1].find((factor) => factor * magnitude <= maxLength);
  element.style.width = `${(MAX_SCALE_BAR_WIDTH * length) / maxLength}px`;
  element.textContent = formatLength(length);
}

function formatLength(length) {
  if (!slide.mpp) return `${length} px`;
  return length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
}

function showError(message) {
  getElement("error").hidden = !message;
  getElement("error").textContent = message ?? "";
}

function setAfterTitle(title) {
  afterPane.element.querySelector("h2").textContent = title;
}

// The viewport

/** Return the downsample at which the whole slide fits a pane. */
function computeFitDownsample() {
  const [width, height] = slide.size;
  return Math.max(width / beforePane.element.clientWidth, height / beforePane.element.clientHeight);
}

function resetViewport() {
  const [width, height] = slide.size;
  viewport = { x: width / 2, y: height / 2, downsample: 1.02 * computeFitDownsample() };
}

function setViewport(x, y, downsample) {
  const [width, height] = slide.size;
  viewport = { x: clamp(x, 0, width), y: clamp(y, 0, height), downsample };
  renderViewport();
}

/** Move the center by (dx, dy) screen pixels. */
function panBy(dx, dy) {
  if (!slide || !viewport) return;
  const { x, y, downsample } = viewport;
  setViewport(x + dx * downsample, y + dy * downsample, downsample);
}

/** Multiply the downsample by `factor`. The anchor, in screen pixels from the center, stays fixed. */
function zoomBy(factor, anchorX = 0, anchorY = 0) {
  if (!slide || !viewport) return;
  const maxDownsample = Math.max(2 * computeFitDownsample(), 1, viewport.downsample);
  const downsample = clamp(viewport.downsample * factor, MIN_DOWNSAMPLE, maxDownsample);
  const change = viewport.downsample - downsample;
  setViewport(viewport.x + anchorX * change, viewport.y + anchorY * change, downsample);
}

// The form, and its copy in the URL fragment

function getOptionValues(select) {
  return [...select.options].map((option) => option.value);
}

/** Switch to the slide `name`. The viewport is kept, unless it showed a whole slide or lies outside the new one. */
function setSlide(name, description) {
  const wasZoomedOut = slide && viewport.downsample >= computeFitDownsample();
  slide = { ...description, name };
  const [width, height] = slide.size;
  if (!viewport || wasZoomedOut || viewport.x > width || viewport.y > height) resetViewport();
  const outputOptions = slide.outputs.map((output) => new Option(output, output));
  form.output.replaceChildren(...outputOptions, new Option("as it is read", ""));
  document.title = `${name} - wsinorm`;
}

/** Make both panes match the form. */
async function updatePanes() {
  latestUpdateId += 1;
  const updateId = latestUpdateId;
  const name = form.slide.value;
  paneContainer.classList.toggle("flipping", form.flip.checked);
  getElement("legend").hidden = !form.survey.checked;

  if (slide?.name !== name) {
    const description = await fetchJson("slide", { slide: name });
    if (updateId !== latestUpdateId) return;
    getElement("issues").textContent = "";
    setLayer(beforePane, null);
    setLayer(afterPane, null);
    if (description.error) {
      slide = null;
      showError(description.error);
      return;
    }
    setSlide(name, description);
  }

  const outputs = getOptionValues(form.output);
  form.output.value = outputs.includes(requestedOutput) ? requestedOutput : outputs[0];
  form.output.parentElement.hidden = outputs.length < 2;
  setLayer(beforePane, form.survey.checked ? { survey: form.method.value } : {});
  renderViewport();
  if (form.output.value) {
    showWrittenOutput(form.output.value);
  } else {
    await showLiveNormalization(updateId);
  }
}

function showWrittenOutput(output) {
  setAfterTitle(`Written: ${output}`);
  showError(null);
  setLayer(afterPane, { output });
}

async function showLiveNormalization(updateId) {
  const parameters = { reference: form.reference.value, method: form.method.value };
  setAfterTitle("Fitting…");
  const fit = await fetchJson("fit", { slide: slide.name, ...parameters });
  if (updateId !== latestUpdateId) return;
  setAfterTitle(fit.recognized ? `After, as ${fit.recognized}` : "After");
  getElement("issues").textContent = (fit.issues ?? []).join(" ");
  showError(fit.error);
  setLayer(afterPane, fit.error ? null : parameters);
}

function saveState() {
  const state = new URLSearchParams();
  for (const name of SELECT_NAMES) {
    if (form[name].value) state.set(name, form[name].value);
  }
  for (const name of CHECKBOX_NAMES) {
    if (form[name].checked) state.set(name, 1);
  }
  state.set("x", Math.round(viewport.x));
  state.set("y", Math.round(viewport.y));
  state.set("step", Number(viewport.downsample.toPrecision(5)));
  history.replaceState(null, "", `#${state}`);
}

function restoreState() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const name of STATIC_SELECT_NAMES) {
    if (getOptionValues(form[name]).includes(state.get(name))) form[name].value = state.get(name);
  }
  for (const name of CHECKBOX_NAMES) form[name].checked = state.has(name);
  const [x, y, downsample] = ["x", "y", "step"].map((name) => Number.parseFloat(state.get(name)));
  const isValid = [x, y, downsample].every(Number.isFinite) && downsample > 0;
  slide = null;
  viewport = isValid ? { x, y, downsample } : null;
  // A saved state without an output was showing live normalization.
  requestedOutput = state.get("output") ?? (state.has("slide") ? "" : null);
  updatePanes();
}

// Input

function handleFormChange({ target }) {
  // A written output has a fixed reference and method, so changing either one switches to live normalization.
  if (target === form.reference || target === form.method) requestedOutput = "";
  if (target === form.output) requestedOutput = form.output.value;
  updatePanes();
}

function handleResetClick() {
  if (!slide) return;
  resetViewport();
  renderViewport();
}

function handlePointerDown(event) {
  activePointers.set(event.pointerId, event);
  paneContainer.focus();
}

function handlePointerEnd(event) {
  activePointers.delete(event.pointerId);
}

/** Pan with one pointer, and pinch to zoom with two. */
function handlePointerMove(event) {
  const previous = activePointers.get(event.pointerId);
  if (!previous) return;
  const other = [...activePointers.values()].find((pointer) => pointer !== previous);
  if (other) {
    const getDistance = (pointer) => Math.hypot(pointer.clientX - other.clientX, pointer.clientY - other.clientY) || 1;
    zoomBy(getDistance(previous) / getDistance(event));
  } else {
    panBy(previous.clientX - event.clientX, previous.clientY - event.clientY);
  }
  activePointers.set(event.pointerId, event);
}

function handleWheel(event) {
  event.preventDefault();
  if (!event.deltaY) return;
  const bounds = (event.target.closest(".pane") ?? beforePane.element).getBoundingClientRect();
  const anchorX = event.clientX - bounds.x - bounds.width / 2;
  const anchorY = event.clientY - bounds.y - bounds.height / 2;
  const deltaPerDoubling = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 240 : 8;
  zoomBy(2 ** clamp(event.deltaY / deltaPerDoubling, -1, 1), anchorX, anchorY);
}

/** Stack the panes with "Before" on top, or swap them if they are stacked already. */
function flipPanes() {
  if (form.flip.checked) {
    paneContainer.classList.toggle("before");
  } else {
    paneContainer.classList.add("before");
    form.flip.checked = true;
  }
  updatePanes();
}

function splitPanes() {
  form.flip.checked = false;
  updatePanes();
}

function selectSlideByOffset(offset) {
  form.slide.selectedIndex = clamp(form.slide.selectedIndex + offset, 0, form.slide.length - 1);
  updatePanes();
}

const KEY_BINDINGS = {
  f: flipPanes,
  s: splitPanes,
  n: () => selectSlideByOffset(1),
  p: () => selectSlideByOffset(-1),
  "+": () => zoomBy(1 / KEY_ZOOM_FACTOR),
  "=": () => zoomBy(1 / KEY_ZOOM_FACTOR),
  "-": () => zoomBy(KEY_ZOOM_FACTOR),
  arrowleft: () => panBy(-KEY_PAN_PIXELS, 0),
  arrowright: () => panBy(KEY_PAN_PIXELS, 0),
  arrowup: () => panBy(0, -KEY_PAN_PIXELS),
  arrowdown: () => panBy(0, KEY_PAN_PIXELS),
};

function handleKeyDown(event) {
  const action = KEY_BINDINGS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target instanceof HTMLSelectElement && event.key.startsWith("Arrow")) return;
  event.preventDefault();
  action();
}

form.addEventListener("change", handleFormChange);
getElement("reset-viewport").addEventListener("click", handleResetClick);
addEventListener("hashchange", restoreState);
addEventListener("keydown", handleKeyDown);
// These listen in the capture phase, so that they run before Bokeh's.
paneContainer.addEventListener("pointerdown", handlePointerDown, { capture: true });
paneContainer.addEventListener("wheel", handleWheel, { capture: true, passive: false });
addEventListener("pointermove", handlePointerMove, { capture: true });
addEventListener("pointerup", handlePointerEnd, { capture: true });
addEventListener("pointercancel", handlePointerEnd, { capture: true });
paneContainer.style.touchAction = "none";
new ResizeObserver(() => requestAnimationFrame(renderViewport)).observe(beforePane.element);

restoreState();
paneContainer.focus();
