// A request as JSON, Python or curl.

export const ENDPOINT = new URL("v1/systemone", location.origin + location.pathname).href;

// JSON as it was typed. Parsing it here would reorder keys and round numbers.
export class TypedJson {
  constructor(text) {
    this.text = text;
  }
}

// Valid in JSON and Python alike. Characters that steer a terminal or an editor are spelled out.
const quote = text => spelledOut(JSON.stringify(text));

function spelledOut(json) {
  return json.replace(/[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g,
    character => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0"));
}

export function literal(value, inPython = false, indent = "") {
  if (value === null) return inPython ? "None" : "null";
  if (value instanceof TypedJson) {
    return inPython ? `json.loads(${quote(value.text)})` : spelledOut(value.text.replace(/[\t\r\n]+/g, " "));
  }
  if (typeof value === "string") return quote(value);
  const inner = indent + "    ";
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Array.isArray(value) ? value.map(item => literal(item, inPython, inner))
    : [...(value instanceof Map ? value : Object.entries(value))]
      .map(([name, item]) => `${quote(name)}: ${literal(item, inPython, inner)}`);
  return `${open}\n${items.map(item => inner + item).join(",\n")}\n${indent}${close}`;
}

export function asPython(request, needsKey) {
  return `import json
${needsKey ? "import os\n" : ""}from urllib.request import Request, urlopen

body = ${literal(request, true)}
headers = {"Content-Type": "application/json"}
${needsKey ? 'headers["Authorization"] = "Bearer " + os.environ["DECISION_API_KEY"]\n' : ""}\
request = Request(${quote(ENDPOINT)}, json.dumps(body).encode(), headers)
print(json.dumps(json.load(urlopen(request, timeout=600)), indent=2))
`;
}

// The shell expands nothing in a quoted here-document, and no line of the JSON can be its end mark.
export function asCurl(request, needsKey) {
  return `curl --globoff '${ENDPOINT.replaceAll("'", "%27")}' -H 'Content-Type: application/json' \\
  ${needsKey ? '-H "Authorization: Bearer $DECISION_API_KEY" ' : ""}--data-binary @- <<'JSON'
${literal(request)}
JSON
`;
}
