"""The System One protocol over HTTP. It needs the `serve` extra."""

from d3_decide.errors import missing_extra

try:
    from d3_decide.server.app import create_app
    from d3_decide.server.connections import Server
except ModuleNotFoundError as error:
    raise missing_extra("serve", "serving") from error

__all__ = ["Server", "create_app"]
