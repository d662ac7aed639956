import {element} from "./dom.js";

export const EXAMPLES = {
  "Support ticket": () => ({
    state: "The order arrived damaged yesterday. The customer has a receipt and asks for a replacement today.",
    images: [],
    questions: [
      ["route", "choice", "Which team should handle this request?",
        "returns: Refunds and replacements\nbilling: Payments and invoices\ntechnical: Setup and faults"],
      ["receipt", "noul", "Does the customer have a receipt?", ""],
    ],
  }),
  "Review": () => ({
    state: "Lovely room and kind staff, but the street noise kept us awake until three.",
    images: [],
    questions: [["rating", "score", "How satisfied is the guest?", "Unhappy\nMixed\nDelighted"]],
  }),
  "Chart": () => ({
    state: "Sales by region.",
    images: [{name: "the example chart", id: "chart", src: drawChart()}],
    questions: [["tallest", "choice", "Which bar is the tallest?", "red\ngreen\nblue"]],
  }),
};

function drawChart() {
  const canvas = element("canvas", {width: 320, height: 240});
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white";
  pen.fillRect(0, 0, 320, 240);
  [["red", 90], ["green", 200], ["blue", 140]].forEach(([colour, height], index) => {
    pen.fillStyle = colour;
    pen.fillRect(35 + 95 * index, 225 - height, 60, height);
  });
  return canvas.toDataURL();
}
