"""One HTML page that needs no script and no other file."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from d3_decide.errors import RequestError
from d3_decide.evaluation import plots, wording
from d3_decide.evaluation.comparison import Comparison
from d3_decide.evaluation.scoring import Evaluation, Scores

_MOST_CHANGES = 200
# By this start, a later run knows that it may replace the file.
OPENING = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="d3 eval">\n'
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --accent: #2f7bd9; --rule: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1, h2, p, dd { overflow-wrap: anywhere }
h2 { border-top: 2px solid var(--rule); padding-top: 1rem; margin-top: 2rem }
small, dt, figcaption { opacity: .75; font-weight: normal }
.caution { background: #f5b30033; border-left: 4px solid #f5b300; padding: .6rem 1rem; font-weight: 600 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.5rem }
dd, figure { margin: 0 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 0 2rem }
@media (min-width: 44rem) { .plots { grid-template-columns: 1fr 1fr } }
svg text { font-size: 12px; fill: currentColor }
polyline { fill: none }
.grid { stroke: var(--rule) }
.guide { stroke: currentColor; stroke-dasharray: 5 4 }
.data { stroke: var(--accent); stroke-width: 2 }
circle { fill: var(--accent) }
.earlier { --accent: #d9822f }
.key { border-left: 1.2rem solid var(--accent); padding: 0 1rem 0 .4rem }
blockquote { margin: 0; font-style: italic; white-space: pre-wrap; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
th, td { padding: .25rem .6rem; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top }
td.text { min-width: 7rem; overflow-wrap: anywhere; unicode-bidi: isolate }
.number { text-align: right; font-variant-numeric: tabular-nums }
@media (max-width: 44rem) {
  tr { display: flex; flex-wrap: wrap; gap: 0 1rem; padding: .4rem 0; border-bottom: 1px solid var(--rule) }
  tr:first-child { display: none }
  td, td.text { min-width: 0; padding: 0; border: 0 }
  td:first-child { width: 100%; font-weight: 600 }
  td + td::before { content: attr(data-head) ": "; opacity: .75 }
}
</style>
"""


def require_replaceable(path: Path) -> None:
    if not path.parent.is_dir():
        raise RequestError(f"cannot write the report {path}: its folder does not exist")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(OPENING)) in (b"", OPENING.encode()):
                return
    if path.exists():
        raise RequestError(f"{path} exists and is not a report of d3 eval; choose another name")


def render(evaluation: Evaluation) -> str:
    sections = []
    for name, scores in evaluation.questions.items():
        sections += [_heading(name, scores), _facts(wording.facts(scores)), _plots([scores])]
        sections += _details(scores, evaluation)
    return _page("Evaluation", [wording.origin(evaluation)], wording.cautions(evaluation), sections)


def render_comparison(comparison: Comparison, verdicts: Mapping[str, str] | None = None) -> str:
    """`verdicts` are a fit's, by question."""
    sections, sides = [], wording.sides(is_fit := bool(verdicts))
    key = f'<p><b class="key earlier">{sides[0].capitalize()}</b> <b class="key">{sides[1].capitalize()}</b></p>'
    for name, difference in comparison.questions.items():
        runs = comparison.before.questions[name], comparison.after.questions[name]
        sections += [_heading(name, runs[1]), f"<p>{verdicts[name]}</p>" if verdicts else ""]
        sections += [_facts(wording.difference_facts(difference, runs[1], is_fit))]
        sections += [_table(wording.measure_table(runs, sides)), _plots(runs, key)]
        changes = wording.change_table(difference, sides, _MOST_CHANGES)
        sections += _details(runs[1], comparison.after) if verdicts else [_table(changes, comparison.before)]
    cautions = wording.cautions(comparison.before, comparison.after)
    return _page("Fit" if verdicts else "Comparison", wording.origins(comparison, is_fit), cautions, sections)


def _page(title: str, origins: list[str], cautions: Iterable[str], sections: list[str]) -> str:
    parts = [f"{OPENING}{_HEAD}<title>{escape(origins[0])}</title>", f"<h1>{title}</h1>"]
    parts += [f"<p>{escape(origin)}</p>" for origin in origins]
    parts += [f'<p class="caution">{caution}</p>' for caution in cautions]
    return "\n".join([*parts, *filter(None, sections), "</html>\n"])


def _heading(name: str, scores: Scores) -> str:
    asked = f"\n<blockquote>{escape(scores.instructions)}</blockquote>" if scores.instructions else ""
    return f"<h2>{escape(name)} <small>{'yes/no' if scores.type == 'noul' else scores.type}</small></h2>{asked}"


def _facts(facts: list[tuple[str, str]]) -> str:
    terms = "".join(f"<dt>{term[0].upper()}{term[1:]}</dt><dd>{escape(fact)}</dd>" for term, fact in facts)
    return f"<dl>{terms}</dl>"


def _plots(runs: Sequence[Scores], key: str = "") -> str:
    if not all(scores.reliability for scores in runs):
        return ""
    reliability = "Below the dashed line, the model is surer than it is right. Larger dots hold more rows."
    coverage = "The dashed line is the wanted precision"
    coverage += "; a large dot is a threshold." if any(scores.threshold.precision for scores in runs) else "."
    figures = _figure("Reliability", plots.reliability_plot(runs), reliability)
    return f'{key}<div class="plots">{figures}{_figure("Coverage", plots.coverage_plot(runs), coverage)}</div>'


def _details(scores: Scores, run: Evaluation) -> list[str]:
    tables = (wording.confusion_table(scores), wording.class_table(scores))
    return [_table(wording.mistake_table(scores), run), *map(_table, tables)]


def _figure(title: str, plot: str, caption: str) -> str:
    return f"<figure><h3>{title}</h3>{plot}<figcaption>{caption}</figcaption></figure>"


def _table(table: wording.Table, lines_of: Evaluation | None = None) -> str:
    """On a narrow screen each row becomes a block, in which every cell is named."""
    if not table.rows:
        return ""
    heads = list(map(str.capitalize, table.heads))
    styles = ["text" if place < table.text_columns else "number" for place in range(len(heads))]

    def row(tag: str, cells: Sequence[str]) -> str:
        marked = (
            f'<{tag} class="{style}" data-head="{head}">{_wrapping(cell)}</{tag}>'
            for style, head, cell in zip(styles, heads, cells, strict=True)
        )
        return f"<tr>{''.join(marked)}</tr>\n"

    note = f"<p><small>Lines are those of {escape(lines_of.input)}.</small></p>" if lines_of else ""
    rows = row("th", heads) + "".join(row("td", cells) for cells in table.rows)
    return f"<h3>{table.title}</h3>\n{note}<table>\n{rows}</table>"


def _wrapping(text: str) -> str:
    """Long option names break at their underscores."""
    return escape(text).replace("_", "_<wbr>")
