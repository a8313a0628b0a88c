"use strict";

const POLL_INTERVAL_MILLISECONDS = 500;
// An unfinished run whose last snapshot is older than this is shown as stale.
const STALE_AFTER_SECONDS = 10;
const FINAL_RUN_STATES = ["finished", "stopped"];
const FINAL_SLIDE_STAGES = ["done", "skipped", "failed"];

let lastResponse = { entries: [], receivedTime: Date.now() };

/** Return H:MM:SS, or "" for null. */
function formatDuration(seconds) {
  if (seconds === null) return "";
  const totalSeconds = Math.round(seconds);
  const hours = Math.floor(totalSeconds / 3600);
  const minutes = Math.floor(totalSeconds / 60) % 60;
  const padField = (value) => String(value).padStart(2, "0");
  return `${hours}:${padField(minutes)}:${padField(totalSeconds % 60)}`;
}

function formatCount(value) {
  return Math.round(value).toLocaleString("en");
}

function formatRate(megapixelsPerSecond) {
  if (!megapixelsPerSecond) return "";
  return megapixelsPerSecond < 10 ? megapixelsPerSecond.toFixed(1) : formatCount(megapixelsPerSecond);
}

/** Set the text of descendants by selector. Unchanged text is not rewritten, so that a selection in it survives. */
function updateTexts(parent, textBySelector) {
  for (const [selector, text] of Object.entries(textBySelector)) {
    const element = parent.querySelector(selector);
    if (element.textContent !== text) element.textContent = text;
  }
}

/** Give `parent` one clone of a template per item, reusing its existing children. */
function renderList(parent, templateId, items, renderItem) {
  const template = document.getElementById(templateId).content.firstElementChild;
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append(template.cloneNode(true));
  items.forEach((item, index) => renderItem(parent.children[index], item));
}

function renderSlide(row, slide, isRunning) {
  row.dataset.stage = slide.stage;
  row.querySelector("progress").value = slide.share;
  updateTexts(row, {
    ".name": slide.name,
    ".cause": slide.cause ?? "",
    ".stage": slide.stage,
    ".percent": `${Math.floor(100 * slide.share)}%`,
    ".rate": formatRate(slide.mpx_per_second),
    ".remaining": isRunning ? formatDuration(slide.seconds_left) : "",
  });
}

function getDisplayState({ run, ageSeconds }) {
  const isStale = !FINAL_RUN_STATES.includes(run.state) && ageSeconds > STALE_AFTER_SECONDS;
  return isStale ? "stale" : run.state;
}

function renderRun(section, entry) {
  const { run, ageSeconds } = entry;
  const state = getDisplayState(entry);
  const isRunning = state === "running";
  const listedCount = run.slides.filter((slide) => FINAL_SLIDE_STAGES.includes(slide.stage)).length;
  const omittedCount = run.done + run.skipped + run.failed - listedCount;
  section.dataset.state = state;
  section.classList.toggle("has-failures", run.failed > 0);
  section.querySelector("progress").value = run.share;
  updateTexts(section, {
    ".output": run.output,
    ".task": `${run.task}, ${formatCount(run.count)} ${run.count === 1 ? "slide" : "slides"}`,
    ".state": state === "stale" ? `stopped or disconnected: no update for ${formatDuration(ageSeconds)}` : state,
    "dd.done": formatCount(run.done),
    "dd.skipped": formatCount(run.skipped),
    "dd.failed": formatCount(run.failed),
    "dd.rate": formatRate(run.mpx_per_second) || "-",
    "dd.elapsed": formatDuration(run.seconds),
    "dd.remaining": (isRunning && formatDuration(run.seconds_left)) || "-",
    ".note": omittedCount ? `${formatCount(omittedCount)} more are in the output directory's summary.csv.` : "",
  });
  renderList(section.querySelector("tbody"), "slide", run.slides, (row, slide) => renderSlide(row, slide, isRunning));
}

/** Return the scheduler's snapshots, or null if it does not respond. */
async function fetchSnapshots() {
  try {
    const response = await fetch("wsinorm.json", { signal: AbortSignal.timeout(1000 * STALE_AFTER_SECONDS) });
    return await response.json();
  } catch {
    return null;
  }
}

async function pollScheduler() {
  const snapshots = await fetchSnapshots();
  setTimeout(pollScheduler, POLL_INTERVAL_MILLISECONDS);
  document.getElementById("offline").hidden = snapshots !== null;
  if (snapshots !== null) lastResponse = { entries: snapshots, receivedTime: Date.now() };

  // Killing a run may also kill its scheduler, so a snapshot's age includes the age of the response.
  const responseAgeSeconds = (Date.now() - lastResponse.receivedTime) / 1000;
  const newestFirst = lastResponse.entries
    .map((entry) => ({ run: entry.run, ageSeconds: entry.silent_seconds + responseAgeSeconds }))
    .reverse();
  const runningEntries = newestFirst.filter((entry) => getDisplayState(entry) === "running");
  const otherEntries = newestFirst.filter((entry) => getDisplayState(entry) !== "running");
  document.getElementById("idle").hidden = newestFirst.length > 0;
  renderList(document.getElementById("runs"), "run", [...runningEntries, ...otherEntries], renderRun);
}

pollScheduler();
