"""Environments for the tests. Each writes a line to a ledger when it is made and when it closes."""

import asyncio
import os
import signal
import socket
import subprocess
import time
import zlib


class Tally:
    """This is written as TRL's examples are: it has no close, and its reset takes any columns."""

    def reset(self, **row):
        self.total = row["start"]
        return f" It starts at {self.total}.<|im_end|>"

    def add(self, amount: int) -> int:
        """Add to the tally.

        Args:
            amount: How much to add.
        """
        self.total += self._checked(amount)
        return self.total

    @property
    def not_a_tool(self):
        raise AssertionError

    def _checked(self, amount):
        if amount < 0:
            raise ValueError("it only goes up")
        return amount

    def get_reward(self):
        return self.total


class Unscored:
    def reset(self, seed):
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": str(seed)}]


class Undocumented:
    def reset(self): ...
    def helper(self): ...


class Sandbox:
    """This holds a port and maybe a child, and fails where and how its row says."""

    def __init__(self, ledger):
        self.ledger = ledger
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.number = self.fault = None
        self.uses = 0

    def _note(self, *words):
        with open(self.ledger, "a") as file:
            file.write(" ".join(map(str, words)) + "\n")

    def _begin(self, number, fault, has_child):
        self.number = os.getpid() if number is None else number
        self.fault = fault
        child = subprocess.Popen(["sleep", "999"]).pid if has_child else os.getpid()
        self._note("made", self.number, os.getpid(), child, self.listener.getsockname()[1])

    def _fault_in(self, method):
        """Raise or crash here, or return whether to hang."""
        where, how = self.fault or (None, None)
        if where != method:
            return False
        if how == "raise":
            raise ValueError(f"no luck in {method}")
        if how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "deaf":  # as in a library's C code
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if how in ("block", "deaf"):
            time.sleep(9999)
        return True

    def _maybe_fail(self, method):
        while self._fault_in(method):
            try:
                time.sleep(9999)
            except Exception:
                continue

    def reset(self, number=None, fault=None, has_child=False):
        self._begin(number, fault, has_child)
        self._maybe_fail("reset")
        return "!" * (self.number % 3)

    def use(self) -> int:
        """Use the sandbox."""
        self._maybe_fail("use")
        self.uses += 1
        return self.uses

    def get_reward(self, messages):
        self._maybe_fail("get_reward")
        text = messages[-1]["content"].encode()
        return {"score": zlib.crc32(text) / 2**32, "number": self.number, "uses": self.uses}

    def close(self):
        print("closing", end="\r", flush=True)
        self._note("closed", self.number)
        self._maybe_fail("close")


class AsyncSandbox(Sandbox):
    async def _maybe_fail_later(self, method):
        await asyncio.sleep(9999 if self._fault_in(method) else 0)

    async def reset(self, number=None, fault=None, has_child=False):
        self._begin(number, fault, has_child)
        await self._maybe_fail_later("reset")

    async def use(self) -> int:
        """Use the sandbox."""
        await self._maybe_fail_later("use")
        self.uses += 1
        return self.uses

    async def get_reward(self):
        await self._maybe_fail_later("get_reward")
        return {"score": 1, "number": self.number, "uses": self.uses}

    async def close(self):
        await asyncio.sleep(0)
        self._note("closed", self.number)
        await self._maybe_fail_later("close")


class Background:
    """Its reset leaves a task that needs the event loop while the model writes."""

    async def reset(self, marker):
        self.task = asyncio.create_task(self._mark(marker))

    async def _mark(self, marker):
        await asyncio.sleep(0.05)
        open(marker, "w").close()
