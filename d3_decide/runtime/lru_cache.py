"""A least-recently-used cache with a bound on its entries' total size, safe across threads and forks."""

import threading
from collections import OrderedDict

from d3_decide.runtime.forks import on_fork


class LruCache[Value]:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()
        self.after_fork()
        on_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def get_value(self, key: bytes) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put_value(self, key: bytes, value: Value, size: int) -> None:
        """A value larger than the capacity is not stored, and evicts nothing."""
        if size > self.capacity:
            return
        with self._lock:
            self._entries.pop(key, None)
            # Summed anew, as Ctrl-C could leave a running total wrong.
            total_size = size + sum(entry_size for _, entry_size in self._entries.values())
            while total_size > self.capacity:
                total_size -= self._entries.popitem(last=False)[1][1]
            self._entries[key] = value, size
