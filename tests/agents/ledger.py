"""Reads the ledger that the sandboxes in user/environments.py keep."""

import time
from collections import Counter

import psutil


class Ledger:
    def __init__(self, path):
        lines = path.read_text().splitlines() if path.exists() else []
        entries = [line.split() for line in lines]
        # An episode can be abandoned before its reset has noted anything, and is closed even so.
        numbers = {number for kind, number, *_ in entries if kind == "made"}
        entries = [entry for entry in entries if entry[1] in numbers]
        self.made = {int(e[1]): list(map(int, e[2:])) for e in entries if e[0] == "made"}
        self.closed = Counter(int(e[1]) for e in entries if e[0] == "closed")
        self.most_at_once = alive = 0
        for kind, *_ in entries:
            alive += 1 if kind == "made" else -1
            self.most_at_once = max(self.most_at_once, alive)

    def left_behind(self):
        """The sandboxes' processes that still run, and their ports that those still hold."""
        pids = {pid for *own, _ in self.made.values() for pid in own}
        ports = {port for *_, port in self.made.values()}
        statuses = {each.pid: each.info["status"] for each in psutil.process_iter(["status"])}
        running = [pid for pid in pids if statuses.get(pid, "zombie") != "zombie"]
        listening = [each for each in psutil.net_connections("tcp4") if each.status == "LISTEN"]
        return running + [e.laddr for e in listening if e.laddr.port in ports and e.pid in pids]


def wait_until(condition):
    """Wait for something that must happen. The test's own time limit ends a wait in vain."""
    while not condition():
        time.sleep(0.02)
