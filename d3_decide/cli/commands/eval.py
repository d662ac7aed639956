"""`d3 eval`: measure answers against labels, choose a probability threshold, or compare two runs."""

import argparse
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from d3_decide.cli.row_options import add_study_options, chosen_input, chosen_study
from d3_decide.cli.terminal import quoted, write_error

if TYPE_CHECKING:
    from d3_decide.evaluation.scoring import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study_options(parser)
    parser.add_argument("other", nargs="?", metavar="OTHER", help="a second output of d3 batch, to compare with INPUT")
    parser.epilog = 'example: d3 eval in.csv --noul "refund=Do they want money back?" --label refund=refunded'


def run(args: argparse.Namespace) -> int:
    from d3_decide.cli import scores
    from d3_decide.evaluation.report import render, render_comparison
    from d3_decide.evaluation.run import run_comparison, run_evaluation

    source, study = chosen_input(args), chosen_study(args)
    if args.other is not None:
        both = run_comparison([source, replace(source, source=args.other)], study)
        scores.show_scores(args, asdict(both), scores.comparison_lines(both), lambda: render_comparison(both))
        return scores.exit_code(both.before, both.after)
    evaluation = run_evaluation(source, study)
    scores.show_scores(args, asdict(evaluation), scores.evaluation_lines(evaluation), lambda: render(evaluation))
    write_error(_next_step(args, evaluation))
    return scores.exit_code(evaluation)


def _next_step(args: argparse.Namespace, evaluation: Evaluation) -> str:
    from d3_decide.cli.scores import batch_command, state_and_model

    asked = ["--questions", args.questions_file] if args.questions_file else []
    asked += [word for flag in args.questions or () for word in (f"--{flag.kind}", flag.typed)]
    asked += ["--instructions", args.instructions] if args.instructions else []
    cuts = {name: scores.threshold.probability for name, scores in evaluation.questions.items()}
    acting = [word for name, cut in cuts.items() if cut is not None for word in ("--threshold", f"{name}={cut:f}")]
    if evaluation.is_saved:  # the output does not say how it was asked for
        asked, same = ["OPTIONS"], ", with the OPTIONS of the batch that gave these answers"
    else:
        asked, same = [*state_and_model(args), *asked], ""
    if acting:
        return f"Next{same}:\n  {batch_command(*asked, *acting, '--unsure', 'review.csv')}"
    labels = [word for pair in args.labels for word in ("--label", "=".join(pair))]
    rows = "LABELLED_ROWS" if evaluation.is_saved else args.input
    return f"To learn from these labels{same}:\n  {quoted('d3', 'fit', rows, *asked, *labels, '-o', 'fitted.json')}"
