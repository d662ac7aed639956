// From the form to a request, or to what must be mended first.

import {TypedJson} from "./code.js";

const MOST = {choice: 255, score: 10};

// As in `d3 ask`, only an object or an array is read as JSON.
export function readState(text) {
  try {
    const value = JSON.parse(text);
    return value !== null && typeof value === "object" ? new TypedJson(text) : text;
  } catch {
    return text;
  }
}

// Each fault is [the question's place, its field, the message]. Maps keep their order, where an object would sort
// names that look like numbers.
export function readRequest(form) {
  const questions = new Map(), faults = [];
  form.questions.forEach(([name, kind, instructions, options], place) => {
    const fault = (field, message) => message && faults.push([place, field, message]);
    const lines = options.split("\n").map(line => line.trim()).filter(Boolean);
    const question = {type: kind, ...(instructions.trim() && {instructions})};
    fault("name", name.trim() ? questions.has(name) && `Two questions are named “${name}”.` : "Give it a name.");
    if (kind === "noul") fault("instructions", !instructions.trim() && "Write the question to answer with yes or no.");
    else fault("options", faultOfOptions(kind, kind === "choice" ? lines.map(line => readOption(line)[0]) : lines));
    if (kind !== "noul") question.criteria = kind === "choice" ? new Map(lines.map(readOption)) : lines;
    questions.set(name, question);
  });
  const images = form.images.map(image => image.src);
  return {request: {state: readState(form.state), questions, ...(images.length && {images})}, faults};
}

function readOption(line) {
  const cut = line.indexOf(": ");
  return cut < 0 ? [line, null] : [line.slice(0, cut).trim(), line.slice(cut + 2).trim()];
}

function faultOfOptions(kind, names) {
  const what = kind === "choice" ? "options" : "levels";
  if (names.length < 2) return `Give two ${what} or more, each on a line of its own.`;
  if (names.length > MOST[kind]) return `There are ${names.length} ${what}; ${MOST[kind]} is the most.`;
  if (names.includes("")) return "Each option needs a name before its colon.";
  const repeated = names.find((name, place) => names.indexOf(name) < place);
  return repeated && `Two ${what} are named “${repeated}”.`;
}
