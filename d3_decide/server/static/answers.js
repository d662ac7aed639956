import {element} from "./dom.js";

const percent = share => `${(100 * share).toFixed(1)}%`;

// In the levels' own terms: the protocol's score counts them from 0.
function average(rows, score) {
  const areNumbers = rows.every(([level]) => Number.isFinite(Number(level)));
  if (!areNumbers) return `nearest to “${rows[Math.round(score)][0]}” on average`;
  const mean = rows.reduce((sum, [level, share]) => sum + level * share, 0);
  return `${mean.toFixed(2)} on average, from ${rows[0][0]} to ${rows.at(-1)[0]}`;
}

export function answerCard(name, question, answer) {
  let rows = [["Yes", answer.noul], ["No", 1 - answer.noul]];
  const notes = [question.instructions];
  if (question.type === "choice") rows = [...question.criteria.keys()].map(key => [key, answer.probabilities[key]]);
  if (question.type === "score") {
    rows = question.criteria.map((level, index) => [level, answer.probabilities[index]]);
    notes.push(average(rows, answer.score));
  }
  if ("x_accepted" in answer) notes.push(answer.x_accepted ? "accepted" : "not accepted");
  if (answer.x_fit) notes.push(`fit ${answer.x_fit}`);
  const top = Math.max(...rows.map(([, share]) => share));
  return element("article", {}, element("h3", {}, name),
    element("p", {className: "soft"}, notes.filter(Boolean).join(" · ")),
    ...rows.map(([label, share]) => {
      const bar = element("div", {className: "bar"});
      bar.style.width = percent(share);
      return element("div", {className: share === top ? "option top" : "option"},
        element("span", {className: "name"}, label), element("div", {className: "track"}, bar),
        element("span", {className: "percent"}, percent(share)));
    }));
}
