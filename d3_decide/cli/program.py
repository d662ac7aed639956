"""What `d3` and the demos have in common as programs: parsing, error messages and exit codes."""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from d3_decide.cli.terminal import OutputClosed, write_error, write_result
from d3_decide.errors import D3Error, UsageError
from d3_decide.messages import log, printable, warn

SUCCESS, FAILURE, WRONG_USAGE = 0, 1, 2
INTERRUPTED, OUTPUT_CLOSED = 130, 141  # what shells report for SIGINT and SIGPIPE


class Parser(argparse.ArgumentParser):
    """A parser that knows the function to run with its arguments."""

    def __init__(self, *, run: Callable[[argparse.Namespace], int] | None = None, **settings: Any) -> None:
        # An abbreviation that works today would break, or change meaning, when an option is added.
        super().__init__(allow_abbrev=False, **settings)
        self.set_defaults(run=run, parser=self, refuse_strays=None)

    def error(self, message: str) -> NoReturn:
        write_error(f"{self.prog}: error: {printable(message)}\nSee '{self.prog} --help'.")
        self.exit(WRONG_USAGE)


class StoreOnce(argparse.Action):
    """Refuses a second value, where argparse would drop the first."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, _: Any = None) -> None:
        if getattr(args, self.dest) is not None:
            raise argparse.ArgumentError(self, "can be given only once")
        setattr(args, self.dest, value)


class ShowVersion(argparse.Action):
    """Looks the version up only when asked, as that is slower than the rest of start-up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        write_result(f"d3-decide {version('d3-decide')}")
        parser.exit()


def run_program(parser: Parser, argv: Sequence[str] | None = None) -> int:
    """Parse, run and return the exit code. Help and wrong usage raise SystemExit, as argparse does."""
    try:
        args, strays = parser.parse_known_args(argv)
        try:
            if args.refuse_strays:  # an option's own account of words that no option took
                args.refuse_strays(args, strays)
            if strays:
                raise UsageError(f"unrecognized arguments: {' '.join(strays)}")
            with _messages_on_stderr(parser.prog):
                return int(args.run(args))
        except UsageError as error:
            args.parser.error(str(error))
    except (D3Error, OSError) as error:
        write_error(f"{parser.prog}: error: {error}")
    except MemoryError:
        write_error(f"{parser.prog}: error: out of memory; try a smaller model, a shorter state or smaller images")
    except OutputClosed:
        return OUTPUT_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED
    return FAILURE


@contextmanager
def _messages_on_stderr(program: str) -> Iterator[None]:
    """The library's messages and other packages' warnings, made safe for a terminal. A warning takes one line."""

    class Handler(logging.StreamHandler):  # type: ignore[type-arg]
        def emit(self, record: logging.LogRecord) -> None:
            text = record.getMessage()
            write_error(f"{program}: warning: {' '.join(text.split())}" if record.levelno == logging.WARNING else text)

    level, propagate, log.propagate = log.level, log.propagate, False
    log.setLevel(level or logging.INFO)
    log.addHandler(handler := Handler())
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            yield
    finally:  # a program that called this one gets its own display back
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
