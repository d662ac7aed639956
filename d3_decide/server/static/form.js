// The form on the page, as a plain value: {state, images: [{name, id, src}], questions: [[...FIELDS]]}.

import {$, element, tell} from "./dom.js";

const FIELDS = ["name", "kind", "instructions", "options"];
const OPTION_HINTS = {
  choice: "Options, one a line, as “name” or “name: description”",
  score: "Levels, one a line, lowest first",
};
let images = [];

export const questionBoxes = () => [...$("questions").children].map(box => box.elements);

export function readForm() {
  const questions = questionBoxes().map(fields => FIELDS.map(field => fields[field].value));
  return {state: $("state").value, images, questions};
}

// Equal for equal forms, and quick however large their images are.
export const signature = form => JSON.stringify(form, (key, value) => key === "src" ? undefined : value);

// `remove(form)` is called with what a Remove button would leave.
export function showForm(form, remove) {
  const button = (node, list, index, next) => Object.assign(node, {onclick: event => {
    if (event.detail > 1) return;  // The second click of a double one would land on the next item.
    const now = readForm();
    remove({...now, [list]: now[list].filter((_, place) => place !== index)});
    $(next).focus({preventScroll: true});
  }});
  $("state").value = form.state;
  images = form.images;
  $("images").replaceChildren(...images.map(({name, src}, index) => element("figure", {},
    element("img", {src, alt: name}), element("figcaption", {className: "soft", title: name}, name),
    button(element("button", {type: "button", ariaLabel: `Remove ${name}`}, "Remove"), "images", index, "choose"))));
  $("questions").replaceChildren(...form.questions.map((values, index) => {
    const box = $("question").content.firstElementChild.cloneNode(true);
    FIELDS.forEach((field, place) => { box.elements[field].value = values[place]; });
    button(box.elements.discard, "questions", index, "add");
    return box;
  }));
  layOut();
}

export function layOut() {
  for (const {kind, instructions, options} of questionBoxes()) {
    options.parentElement.hidden = kind.value === "noul";
    options.previousElementSibling.textContent = OPTION_HINTS[kind.value] ?? "";
    instructions.style.height = "auto";
    instructions.style.height = `${instructions.scrollHeight + 2}px`;
  }
}

// An empty message clears the field's fault.
export function showFault(field, message) {
  tell(field.nextElementSibling, message);
  field.ariaInvalid = message ? "true" : null;
}

// Each file becomes an image, or a sentence on why it cannot.
export async function readImage(file) {
  const reader = new FileReader();
  await new Promise(done => { reader.onloadend = done; reader.readAsDataURL(file); });
  if (reader.error) return `${file.name} could not be read: ${reader.error.message}`;
  const opens = ["", ...$("files").accept.split(",")].includes(file.type) && await new Promise(done => {
    element("img", {onload: () => done(true), onerror: () => done(false), src: reader.result});
  });
  if (!opens) return `${file.name} is not a PNG, JPEG or WebP image.`;
  return {name: file.name, id: `${Date.now()}-${Math.random()}`, src: reader.result};
}
