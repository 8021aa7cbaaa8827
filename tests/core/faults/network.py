"""Virtual time, and links that delay, repeat, swallow and break."""

import heapq
from itertools import count


class Timeline:
    def __init__(self):
        self.now = 0.0
        self._events, self._serials = [], count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._serials), action, arguments))

    def run_until(self, end, done=lambda: False):
        while self._events and self._events[0][0] <= end and not done():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)


class Link:
    """Like a WebSocket, it keeps order: once a message is lost, so are all after it, until an end notices."""

    def __init__(self, world, machine):
        self.world, self.machine = world, machine
        self.greeted = self.swallowing = False
        self.open_at = {"server": True, "worker": True}
        self._busy_until = {"server": 0.0, "worker": 0.0}

    def send(self, to, message):
        world, random = self.world, self.world.random
        if world.chance("loss"):
            self.swallowing = True
        if self.swallowing:
            return
        delay = random.expovariate(1.0) if world.chance("delay") else random.uniform(0.0001, 0.002)
        arrival = self._busy_until[to] = max(self._busy_until[to], world.time.now + delay) + 1e-9
        world.time.after(arrival - world.time.now, self._deliver, to, message)
        if world.chance("repeat"):
            world.time.after(arrival - world.time.now + random.expovariate(2.0), self._deliver, to, message)

    def _deliver(self, to, message):
        if self.open_at[to]:
            (self.world.server if to == "server" else self.machine).receive(self, message)

    def close(self, at):
        """What is in flight to the other end may still arrive before it notices."""
        if self.open_at[at]:
            self.open_at[at] = False
            (self.world.server if at == "server" else self.machine).link_closed(self)
            delay = self.world.random.uniform(0, 3 if self.swallowing else 0.01)
            self.world.time.after(delay, self.close, "worker" if at == "server" else "server")
