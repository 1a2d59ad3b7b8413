"""A service for the pool's tests, which keeps a list in its process."""

import asyncio
import os
import time

from hybrid3d.workers.messages import Service


class Notebook(Service):
    def __init__(self):
        self.notes = []

    def call(self, payload):
        method, *arguments = payload
        return getattr(self, method)(*arguments)

    def pid(self):
        return os.getpid()

    def note(self, text, seconds=0):
        time.sleep(seconds)
        self.notes.append(text)
        return self.notes

    def wait(self):
        return asyncio.sleep(999)

    def fail(self):
        raise KeyError("no luck")

    def die(self):
        os._exit(1)

    def unsendable(self):
        return lambda: None
