"""How a command shows Python warnings."""

import warnings

from d3_decide.cli.program import Parser, run_program


def test_a_warning_is_one_plain_line(capsys):
    def run(_):
        warnings.warn("running on the CPU:\n  no \x1b[31mdriver", RuntimeWarning, stacklevel=1)
        return 0

    before = warnings.showwarning
    assert run_program(Parser(prog="d3", run=run), []) == 0
    assert capsys.readouterr() == ("", "d3: warning: running on the CPU: no \\x1b[31mdriver\n")
    assert warnings.showwarning is before
