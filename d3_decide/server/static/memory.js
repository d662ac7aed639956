// Keeps the form, and those that Undo and Redo would bring back, for the tab's life. The key is no part of a form.

import {signature} from "./form.js";

const FORMS = `d3 ${location.pathname} forms`, IMAGES = `d3 ${location.pathname} images`;
const MOST_UNDONE = 30;
let keptIds = null, keepsImages = true;

export const forms = {earlier: [], now: null, later: []};
const all = () => [forms.now, ...forms.earlier, ...forms.later];

export function remember(form) {
  forms.earlier = [...forms.earlier, form].slice(-MOST_UNDONE);
}

// Returns a warning if the browser had no room.
export function save() {
  const ids = all().flatMap(form => form.images.map(image => image.id)).join();
  if (ids !== keptIds) {  // Images are large, so they are not written at every key.
    keptIds = ids;
    const sources = some => JSON.stringify(some.flatMap(form => form.images).map(({id, src}) => [id, src]));
    keepsImages = store(IMAGES, sources(all())) || store(IMAGES, sources([forms.now]));
  }
  if (!store(FORMS, signature(forms))) return "This browser cannot keep the form over a reload.";
  return keepsImages ? "" : "These images are too large to keep over a reload.";
}

// Returns the names of the present form's images that were not kept.
export function restore() {
  try {
    Object.assign(forms, JSON.parse(sessionStorage.getItem(FORMS)));
    const sources = new Map(JSON.parse(sessionStorage.getItem(IMAGES)));
    const lost = forms.now.images.filter(({id}) => !sources.has(id)).map(({name}) => name);
    for (const form of all()) {
      form.images = form.images.map(image => ({...image, src: sources.get(image.id)})).filter(({src}) => src);
    }
    return lost;
  } catch {  // Nothing is stored yet, or storage is turned off.
    return [];
  }
}

function store(key, text) {
  try {
    sessionStorage.setItem(key, text);
    return true;
  } catch {
    return false;
  }
}
