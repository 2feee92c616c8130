// What the page shows in each state, and what its buttons do. Text from users and the server is only ever textContent.

import { Controller } from "./controller.js";
import { Link } from "./link.js";
import { Screen } from "./screen.js";

const $ = (id) => document.getElementById(id);
const MAX_PROMPT = 2000;

let status = { state: "connecting" };
let task = null; // the request that is under way
let serial = 0;
let timed = null; // the input whose frame is awaited
let steadySince = 0; // from when a low frame rate means something
let lastInput = 0;
let errorTimer;

const link = new Link({
  onStatus(news) {
    const hadWorld = status.hadWorld ?? hasWorld();
    const changed = news.state !== status.state;
    if (hadWorld && news.player !== status.player) complain("The connection was down too long, and your game is gone.");
    status = news;
    tellIfHidden();
    if (news.kind) document.body.dataset.kind = news.kind;
    screen.interval = 1000 / (news.fps * news.speed);
    show();
    if (changed) moveFocus();
  },
  onFrame: (frame) => screen.add(frame),
  onDrop: () => leave({ state: "dropped", hadWorld: status.hadWorld ?? hasWorld(), player: status.player }),
  onFarewell: (reason) => leave({ state: "ended", reason }),
  onError: complain,
  onProgress: (share) => task && (task.detail = `${Math.round(100 * share)}%`),
});

const screen = new Screen($("screen"), {
  onDrawn(frame) {
    if (frame.index === 0) link.send({ type: "seen", step: frame.step });
    if (!timed || frame.serial < timed.serial) return;
    $("latency").textContent = `${Math.round(performance.now() - timed.since)} ms`;
    timed = null;
  },
  onFault: (error) => link.drop(error.name === "NotSupportedError" ? "This browser cannot decode H.264." : null),
});

const controller = new Controller($("screen"), {
  mayTake: () => status.kind === "world" && status.state === "playing" && !task,
  onTaken: (isTaken) => document.body.classList.toggle("steering", isTaken),
  onControl(control, keysChanged) {
    if (keysChanged) timeInput();
    link.send({ type: "control", serial, ...control });
  },
});

const hasWorld = () => ["playing", "paused"].includes(status.state);
const hasPlace = () => hasWorld() || status.state === "ready";

function tellIfHidden() {
  if (status.hidden !== document.hidden) link.send({ type: "hide", hidden: document.hidden });
}

function timeInput() {
  serial += 1;
  timed ??= { serial, since: performance.now() };
}

function leave(state) {
  [status, timed] = [state, null];
  screen.reset();
  if (state.state === "ended") screen.stopRecording();
  show();
  moveFocus();
}

// The title and the text over the picture, and the buttons with them.
function cover() {
  if (task?.title) return [task.title, task.detail];
  const ahead = status.ahead === 1 ? "1 player is" : `${status.ahead} players are`;
  return {
    connecting: ["Connecting", ""],
    loading: ["Loading the model", "The first time can take some minutes. This page goes on by itself."],
    waiting: ["Waiting for a place", status.ahead ? `${ahead} ahead of you.` : "You are next."],
    ready: status.kind === "world"
      ? ["Start a world", "Choose or drop a picture to start from, or load a world that you saved.", "choose", "skip"]
      : ["Start a video", "Say below what it should show. You can change the prompt while it plays."],
    playing: screen.hasPicture ? null : ["Starting", "The first frames are being made."],
    paused: ["Paused", "", "resume"],
    dropped: ["Disconnected", "Trying again. The server keeps your game for 20 seconds."],
    ended: ["Disconnected", status.reason, "rejoin"],
    insecure: ["This page cannot play video here", "Browsers decode it only on localhost or over HTTPS. Use an SSH tunnel."],
  }[status.state];
}

function notice() {
  if (hasPlace() && status.idle < 30) return `Your place is freed in ${Math.ceil(status.idle)} s, unless you do something.`;
  if (status.state !== "playing") return "";
  if (status.speed < 0.95) return `Slower than real time: the model runs at ${(100 * status.speed).toPrecision(2)}% of full speed.`;
  const skips = performance.now() - steadySince > 4000 && screen.fps < 0.7 * status.fps;
  return skips ? "Frames are being skipped: the network, the encoder or this browser is too slow." : "";
}

function write(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text; // or a screen reader would say it again
}

function show() {
  const [title, detail, ...buttons] = cover() ?? [];
  $("cover").hidden = !title;
  write("title", title ?? "");
  write("detail", detail ?? "");
  write("notice", notice());
  for (const id of ["choose", "skip", "resume", "rejoin"]) $(id).hidden = !buttons.includes(id);
  for (const id of ["another", "load", "send"]) $(id).disabled = !hasPlace() || !!task;
  for (const id of ["pause", "restart", "save"]) $(id).disabled = !hasWorld() || !!task;
  $("record").disabled = !screen.isRecording && !(status.state === "playing" && screen.hasPicture);
  $("record").classList.toggle("recording", screen.isRecording);
  write("record", screen.isRecording ? "Stop recording" : "Record");
  write("pause", status.state === "paused" ? "Resume" : "Pause");
  write("skip", status.picture ? "Use the server's picture" : "Start without one");
  write("send", hasWorld() ? "Steer" : "Start");
  write("fps", status.state === "playing" ? screen.fps.toFixed(0) : "–");
  if (title || document.hidden) {
    controller.letGo();
    steadySince = performance.now();
    if (status.kind === "world" || status.state === "paused") timed = null; // no frame is on its way
  }
}

// A button that vanishes or is disabled loses the focus, and the next step takes it.
function moveFocus() {
  const focused = document.activeElement;
  if (focused !== document.body && focused !== $("screen") && !focused.hidden && !focused.disabled) return;
  const next = ["choose", "resume", "rejoin"].find((id) => !$(id).hidden);
  if (next || hasPlace()) $(next ?? (status.kind === "video" ? "prompt" : "screen")).focus();
}

function complain(text) {
  clearTimeout(errorTimer);
  write("error", text.replace(/\.?$/, "."));
  errorTimer = setTimeout(() => write("error", ""), 12000);
}

// Resolves to what the server sends back, or to nothing after showing why it failed.
async function request(title, failure, message, file) {
  if (task || !hasPlace()) return complain(`${failure}: ${task ? "wait a moment" : "you have no place yet"}`);
  task = { title, detail: "" };
  write("error", "");
  show();
  try {
    return await link.request(message, file);
  } catch (error) {
    timed = null;
    complain(`${failure}: ${error.message}`);
  } finally {
    task = null;
    show();
    moveFocus();
  }
}

function open(file, kind = /\.safetensors$/i.test(file?.name) ? "world" : "picture") {
  if (file) request(`Loading the ${kind}`, `Could not load ${file.name}`, { type: "upload", kind, size: file.size }, file);
}

function download(blob, name, suffix) {
  const stamp = new Date().toISOString().slice(0, 19).replace(/\D/g, "");
  const anchor = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: `${name}-${stamp}.${suffix}` });
  anchor.click();
  setTimeout(() => URL.revokeObjectURL(anchor.href), 60000);
}

const pause = (paused) => link.send({ type: "pause", paused });

$("choose").onclick = $("another").onclick = () => $("picture-file").click();
$("load").onclick = () => $("world-file").click();
$("skip").onclick = $("restart").onclick = () => request("Starting", "Could not start", { type: "start" });
$("pause").onclick = $("resume").onclick = () => pause(status.state !== "paused");
$("rejoin").onclick = () => location.reload();
$("full").onclick = () => $("theatre").requestFullscreen().then(() => $(status.kind === "video" ? "prompt" : "screen").focus());
$("sensitivity").oninput = ({ target }) => (controller.sensitivity = 2 ** target.valueAsNumber);
$("save").onclick = async () => {
  const wasPlaying = status.state === "playing";
  pause(true);
  const world = await request("Saving the world", "Could not save", { type: "save" });
  if (world) download(world, "world", "safetensors");
  if (wasPlaying) pause(false);
};
$("record").onclick = () => {
  if (screen.isRecording) screen.stopRecording();
  else screen.record((clip, suffix) => (clip.size && download(clip, "clip", suffix), show()));
  show();
};
for (const kind of ["picture", "world"]) {
  $(`${kind}-file`).onchange = ({ target }) => {
    open(target.files[0], kind);
    target.value = ""; // so that the same file can be chosen again
  };
}

$("steering").onsubmit = (event) => {
  event.preventDefault();
  const text = $("prompt").value.toWellFormed();
  if (text.length > MAX_PROMPT) return complain(`A prompt may have ${MAX_PROMPT} characters, and this one has ${text.length}`);
  if (!task) timeInput();
  request(hasWorld() ? null : "Starting", "Could not use the prompt", { type: "prompt", text, serial });
};
addEventListener("dragover", (event) => (event.preventDefault(), document.body.classList.add("dragging")));
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length) event.preventDefault();
  open(event.dataTransfer.files[0]);
});

// Any sign of life keeps the place, also from someone who only watches or types.
for (const type of ["pointermove", "keydown"]) {
  addEventListener(type, () => {
    if (!hasPlace() || controller.isTaken || performance.now() - lastInput < 500) return;
    lastInput = performance.now();
    link.send({ type: "control", serial });
  });
}
document.addEventListener("visibilitychange", tellIfHidden);

if ("VideoDecoder" in window) link.connect();
else status = { state: "insecure" };
show();
