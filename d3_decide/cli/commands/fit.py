"""`d3 fit`: learn from labelled rows, and write questions that carry what was learnt."""

import argparse
from pathlib import Path

from d3_decide.cli.row_options import add_study_options, chosen_input, chosen_study, protect_inputs
from d3_decide.cli.terminal import write_error
from d3_decide.errors import RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study_options(parser)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the questions file to write")
    add("--overwrite", action="store_true", help="replace that file if it exists")
    parser.epilog = "example: d3 fit in.csv --state-column text --questions questions.json --label team -o fitted.json"


def run(args: argparse.Namespace) -> int:
    from d3_decide.cli import scores
    from d3_decide.evaluation.report import render_comparison
    from d3_decide.fitting.result import VERDICTS
    from d3_decide.fitting.run import run_fit

    protect_inputs(args, args.output, *filter(None, [args.report]))
    if args.output.is_dir() or args.output.suffix.lower() != ".json":
        raise RequestError(f"cannot write the questions to {args.output}; name a .json file, such as fitted.json")
    if args.output.exists() and not args.overwrite:
        raise RequestError(f"{args.output} exists; choose another output, or add --overwrite to replace it")
    fitted = run_fit(chosen_input(args), chosen_study(args))
    fitted.save(args.output)
    comparison, verdicts = fitted.comparison, {name: VERDICTS[kept] for name, kept in fitted.kept.items()}
    lines = scores.comparison_lines(comparison, verdicts)
    scores.show_scores(args, fitted.report, lines, lambda: render_comparison(comparison, verdicts))
    unsure = ["--unsure", "review.csv"] * any("x_threshold" in question for question in fitted.questions.values())
    command = scores.batch_command(*scores.state_and_model(args), "--questions", str(args.output), *unsure)
    write_error(f"Wrote {args.output}. Next:\n  {command}")
    return scores.exit_code(comparison.after)
