import threading

import psutil


class Peak:
    """How far resident memory rises."""

    def __enter__(self):
        self.extra, self._over = 0, threading.Event()
        self._watcher = threading.Thread(target=self._watch, args=(psutil.Process().memory_info().rss,))
        self._watcher.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._watcher.join()

    def _watch(self, before):
        process = psutil.Process()
        while not self._over.wait(0.02):
            self.extra = max(self.extra, process.memory_info().rss - before)
