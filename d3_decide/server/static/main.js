// Wires the page: editing, asking and copying.

import {answerCard} from "./answers.js";
import {ENDPOINT, TypedJson, asCurl, asPython, literal} from "./code.js";
import {$, element, tell} from "./dom.js";
import {EXAMPLES} from "./examples.js";
import {layOut, questionBoxes, readForm, readImage, showFault, showForm, signature} from "./form.js";
import {forms, remember, restore, save} from "./memory.js";
import {readRequest, readState} from "./request.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, then ask again.";
let asking = null;
let answered = null, copied = null;  // the signatures of the forms that the answers and the code are for

function changed() {
  const now = signature(forms.now = readForm());
  tell($("unkept"), save());
  $("undo").disabled = !forms.earlier.length;
  $("redo").hidden = !forms.later.length;
  $("state-kind").textContent = readState(forms.now.state) instanceof TypedJson ? "State, read as JSON" : "State";
  $("stale").hidden = !$("answers").classList.toggle("stale", answered !== null && answered !== now);
  if (copied === null) return;
  const isStale = $("code").classList.toggle("stale", copied.form !== now);
  $("copied").textContent = isStale ? "The form has changed since this code. Copy it again." : copied.words;
}

function show(form) {
  showForm(form, replace);
  changed();
}

function replace(form) {
  remember(readForm());
  show(form);
}

function travel(from, to) {
  forms[to].push(readForm());
  show(forms[from].pop());
}

async function addFiles(files) {
  const read = await Promise.all([...files].map(readImage));
  const form = readForm(), images = read.filter(image => image.src);
  if (images.length) replace({...form, images: [...form.images, ...images]});
  showImageFault(read.filter(image => !image.src).join("\n"));
}

function showImageFault(message) {
  tell($("image-fault"), message);
  if (message) $("drop").scrollIntoView({block: "nearest"});
}

function markFaults(faults) {
  for (const field of document.querySelectorAll("[aria-invalid]")) showFault(field, "");
  for (const [field, message] of faults) showFault(field, message);
}

const atFields = faults => faults.map(([place, field, message]) => [questionBoxes()[place][field], message]);

function showFaults(faults) {
  markFaults(faults);
  faults[0]?.[0].focus({preventScroll: true});
  faults[0]?.[0].parentElement.scrollIntoView({block: "center"});
}

function showError(message) {
  tell($("error"), message);
  if (message) $("error").scrollIntoView({block: "nearest"});
}

// Null if the form must be mended first.
function checkedRequest() {
  const {request, faults} = readRequest(readForm());
  showFaults(atFields(faults));
  showError(request.questions.size ? "" : "Add a question first.");
  return faults.length || !request.questions.size ? null : request;
}

async function showRefusal(response, form) {
  const {detail} = await response.json().catch(() => ({}));  // A proxy's error may not be JSON.
  if (response.status === 401) {
    $("key-field").hidden = false;
    return showFaults([[$("key"), $("key").value ? "The server refused this key." : "This server needs its key."]]);
  }
  if (!Array.isArray(detail)) return showError(`${detail?.message ?? response.statusText} (HTTP ${response.status})`);
  const faults = [], others = [];
  for (const {loc: [, , name], msg} of detail) {
    const box = questionBoxes().find(fields => fields.name.value === name);
    const [, place, reason] = msg.match(/^images\[(\d+)\](.*)/s) ?? [];
    if (place) showImageFault(form.images[place].name + reason);
    else if (msg.startsWith("the prompt has")) faults.push([$("state"), `Too long with “${name}”: ${msg}.`]);
    else if (box) faults.push([box.instructions, msg]);
    else if (/^(state|the body has the key)\b/.test(msg)) faults.push([$("state"), msg.replace("body", "state")]);
    else others.push(msg);
  }
  showError(others.join("\n"));
  showFaults(faults);
}

async function ask(event) {
  event.preventDefault();
  const request = checkedRequest(), form = readForm(), key = $("key").value.trim();
  if (!request) return;
  asking?.abort();
  const own = asking = new AbortController(), start = performance.now();
  const seconds = () => (performance.now() - start) / 1000;
  const clock = setInterval(() => tell($("elapsed"), `${Math.floor(seconds())} s`), 1000);
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const bearer = key && {Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`};
  let outcome = "No answer.";
  answered = null;
  $("answers").replaceChildren();
  showImageFault("");
  changed();
  $("status").textContent = "Asking…";
  $("cancel").hidden = false;
  $("status").scrollIntoView({block: "nearest"});
  try {
    const headers = {"Content-Type": "application/json", ...bearer};
    const response = await fetch(ENDPOINT, {method: "POST", headers, body: literal(request), signal: own.signal});
    if (!response.ok) return await showRefusal(response, form);
    const {answers, usage, x_notice: notice} = await response.json();
    outcome = `${Math.round(1000 * seconds())} ms round trip · ${usage.input_tokens} tokens`;
    for (const [name, question] of request.questions) $("answers").append(answerCard(name, question, answers[name]));
    if (notice) showFault($("state"), "This holds a picture as text, which the model cannot see. Add it as an image.");
    answered = signature(form);
    changed();
    if (signature(forms.now) === answered) $("answers").scrollIntoView({block: "nearest"});
  } catch {
    if (own.signal.aborted) outcome = "Cancelled.";
    else showError(UNREACHABLE);
  } finally {
    clearInterval(clock);
    if (asking === own) {
      $("status").textContent = outcome;
      $("cancel").hidden = $("elapsed").hidden = true;
    }
  }
}

async function copy(write) {
  const request = checkedRequest();
  if (!request) return;
  $("code").value = write(request, !$("key-field").hidden);
  $("code").hidden = false;
  copied = {form: signature(readForm()), words: "Copied."};
  try {
    await navigator.clipboard.writeText($("code").value);
  } catch {  // Browsers keep the clipboard from plain-HTTP pages on other hosts.
    $("code").focus();
    $("code").select();
    copied.words = "Selected: press Ctrl+C or ⌘C.";
  }
  changed();
}

$("request").onsubmit = ask;
$("request").oninput = () => {
  markFaults(atFields(readRequest(readForm()).faults).filter(([field]) => field.ariaInvalid));
  layOut();
  changed();
};
document.onkeydown = event => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) ask(event);
};
$("add").onclick = () => {
  const form = readForm();
  let number = form.questions.length + 1;
  while (form.questions.some(([name]) => name === `q${number}`)) number++;
  replace({...form, questions: [...form.questions, [`q${number}`, "noul", "", ""]]});
  questionBoxes().at(-1).name.focus();
};
$("undo").onclick = () => travel("earlier", "later");
$("redo").onclick = () => travel("later", "earlier");
$("cancel").onclick = () => asking.abort();
$("choose").onclick = () => $("files").click();
$("files").onchange = () => { addFiles($("files").files); $("files").value = ""; };
document.ondragover = document.ondrop = event => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") addFiles(event.dataTransfer.files);
};
window.onresize = layOut;
$("copy-python").onclick = () => copy(asPython);
$("copy-curl").onclick = () => copy(asCurl);
for (const [name, example] of Object.entries(EXAMPLES)) {
  const onclick = event => event.detail > 1 || replace(example());
  $("examples").append(element("button", {type: "button", onclick}, name));
}
const lost = restore();
show(forms.now ?? Object.values(EXAMPLES)[0]());
showImageFault(lost.map(name => `${name} was too large to keep; add it again.`).join("\n"));
fetch("health").then(response => response.json()).then(health => {
  $("model").textContent = health.model;
  $("key-field").hidden &&= !health.authentication;
  $("stand-in").hidden = !health.stand_in;
}).catch(() => showError(UNREACHABLE));
