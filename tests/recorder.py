"""A display that keeps what it is told."""

from contextlib import contextmanager

from drod._utils.display import Display


class Recorder(Display):
    def __init__(self):
        self.notes, self.warnings, self.advances = [], [], 0

    def note(self, text):
        self.notes.append(text)

    def warn(self, text):
        self.warnings.append(text)

    @contextmanager
    def progress(self, title, total, done=0):
        def advance(status):
            self.advances += 1

        yield advance
