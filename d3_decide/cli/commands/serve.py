"""`d3 serve`: answer requests over HTTP."""

import argparse
import ipaddress
import logging
import os
import signal
import socket
import warnings

from d3_decide.cli.options import add_count, add_engine_options, open_engine, parse_byte_count
from d3_decide.cli.request_flags import read_questions
from d3_decide.errors import D3Error, UsageError
from d3_decide.inference.questions import valid_questions
from d3_decide.messages import log, say
from d3_decide.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1; beyond loopback, set DECISION_API_KEY")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 picks a free one")
    parser.add_argument("--allow-no-key", action="store_true", help="serve other machines without a key")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a host name that a keyless server answers to"
    )
    add_count(parser, "--queue-size", "light requests held at once, and heavy ones (default: 32)", default=32)
    parser.add_argument(
        "--entropy-confidence", action="store_true", help="put the vendor's formula in confidence, not TypeSafe's"
    )
    parser.add_argument("--questions", metavar="FILE", help="apply its fits and thresholds to questions worded alike")
    parser.add_argument("--access-log", action="store_true", help="log a line for each request, without its content")
    levels = ("debug", "info", "warning", "error")
    parser.add_argument("--log-level", type=str.lower, choices=levels, default="info", help="default: info")
    effect = f"for a state-once model's encoded states; 0 turns that cache off (default: {Settings.state_cache_bytes})"
    parser.add_argument("--state-cache-bytes", type=parse_byte_count, metavar="N", help=effect)
    add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    from d3_decide.server import Server, create_app

    log.setLevel(args.log_level.upper())
    logging.getLogger("d3_decide.access").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # its warnings quote bytes of bad requests
    warnings.filterwarnings("ignore", "Image size")  # Pillow's, for pictures that are within our own limits
    api_key = os.environ.get("DECISION_API_KEY", "").strip()
    if questions := args.questions and read_questions(args.questions):
        valid_questions(questions)
    with _bind(args.host, args.port, bool(api_key) or args.allow_no_key) as listener, open_engine(args) as engine:
        app = create_app(
            engine,
            api_key=api_key,
            queue_size=args.queue_size,
            allowed_hosts=args.allow_host,
            entropy_confidence=args.entropy_confidence,
            questions=questions,
            access_log=args.access_log,
        )
        server = Server(app, "debug" if args.log_level == "debug" else "error")  # it warns of every bad request
        # uvicorn raises the signal again once it has drained; handled here, that is a clean exit.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        say(f"Serving {engine.model_name} at http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([listener])
    return 0


def _bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Before the model loads, so that a taken port is reported at once."""
    if not 0 <= port <= 65535:
        raise UsageError(f"--port must be from 0 to 65535, not {port}")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
            raise UsageError(f"other machines can reach {host!r}; set DECISION_API_KEY, or pass --allow-no-key")
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if the protocol is named
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise D3Error(f"cannot listen on {host!r}, port {port}: {error}") from error
    return listener
