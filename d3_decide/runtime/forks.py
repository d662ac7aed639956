"""Lets objects that hold threads or locks repair themselves in a forked child, where those did not come along."""

import os
import sys
import weakref
from typing import Protocol


class Repairable(Protocol):
    def after_fork(self) -> None: ...


_registered: weakref.WeakSet[Repairable] = weakref.WeakSet()


def on_fork(item: Repairable) -> None:
    _registered.add(item)


def _repair_all() -> None:
    for item in _registered:
        item.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_repair_all)
