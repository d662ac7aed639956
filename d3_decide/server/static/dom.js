export const $ = id => document.getElementById(id);

// Strings given to append() become text nodes, so no one's text is ever parsed as markup.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function tell(node, message) {
  node.textContent = message;
  node.hidden = !message;
}
