"""A store and a clock under a seeded scheduler. Each actor is a thread, and one runs at a time."""

import io
import random
import threading
from contextlib import suppress
from datetime import timedelta

from backends.errors import Conflict, StoreUnavailable
from tests.support.memory import FakeClock, MemoryStore


class Crashed(BaseException):
    pass


class World:
    def __init__(self, seed, store_type=MemoryStore):
        self.chance = random.Random(seed)
        self.clock = FakeClock()
        self.store = store_type(self.clock)
        self.after_write = lambda key, actor: None
        self.faulty = True
        self._late = []
        self._actors = []
        self._turn_ended = threading.Semaphore(0)

    def add(self, name, script):
        self._actors.append(Actor(self, name, script))

    def run(self):
        """An actor keeps running for a while, or is passed over for long: that is a pause."""
        actor = None
        try:
            while living := [actor for actor in self._actors if not actor.ended]:
                if actor not in living or self.chance.random() < 0.12:
                    actor = self.chance.choice(living)
                if self.chance.random() < 0.04:
                    self.clock.advance(self.chance.choice([1, 70, 4000]))
                if self._late and self.chance.random() < 0.1:
                    self._late.pop(self.chance.randrange(len(self._late)))()
                actor.turn.release()
                self._turn_ended.acquire()
                if actor.failure:
                    raise actor.failure
            while self._late:
                self._late.pop()()
        finally:
            for actor in self._actors:
                actor.dead = True
                actor.turn.release()


class Actor:
    """It is also its own view of the store and the clock."""

    url = "memory://store"

    def __init__(self, world, name, script):
        self.world, self.name = world, name
        self.turn = threading.Semaphore(0)
        self.ended = self.dead = False
        self.failure = None
        self._skew_s = 0
        threading.Thread(target=self._live, args=[script], daemon=True).start()

    def _live(self, script):
        self.turn.acquire()
        try:
            if not self.dead:
                script(self)
        except Crashed:
            pass
        except BaseException as error:
            self.failure = error
        self.ended = True
        self.world._turn_ended.release()

    def _give_way(self):
        if not self.dead:
            self.world._turn_ended.release()
            self.turn.acquire()
        self.dead |= self.world.faulty and self.world.chance.random() < 0.004
        if self.dead:
            raise Crashed

    def monotonic(self):
        return self.world.clock.monotonic()

    def now(self):
        if self.world.chance.random() < 0.05:
            self._skew_s = self.world.chance.choice([0, -(10**7), 10**7])
        return self.world.clock.now() + timedelta(seconds=self._skew_s)

    def sleep(self, seconds):
        self.world.clock.advance(seconds)
        self._give_way()

    def _read(self, call):
        self._give_way()
        if self.world.faulty and self.world.chance.random() < 0.02:
            raise StoreUnavailable("a read was lost")
        return call()

    def _write(self, key, call):
        world = self.world

        def land():
            result = call()
            world.after_write(key, self)
            return result

        def land_unheard():
            with suppress(Conflict):
                land()

        self._give_way()
        fates = ["fine", "lost", "reply lost", "late", "repeated", "repeated late"]
        fate = world.chance.choices(fates, [88, 2, 3, 3, 2, 2])[0] if world.faulty else "fine"
        if fate in ("late", "repeated late"):
            world._late.append(land_unheard)
        elif fate in ("reply lost", "repeated"):
            land_unheard()
        if fate in ("lost", "reply lost", "late"):
            raise StoreUnavailable(fate)
        result = land()
        self._give_way()
        return result

    def get(self, key, offset=0, length=None):
        return self._read(lambda: self.world.store.get(key, offset, length))

    def get_versioned(self, key):
        return self._read(lambda: self.world.store.get_versioned(key))

    def list(self, prefix):
        return self._read(lambda: iter(list(self.world.store.list(prefix))))

    def put(self, key, body):
        body.seek(0)
        data = body.read()
        self._write(key, lambda: self.world.store.put(key, io.BytesIO(data)))

    def swap(self, key, data, version, hurried=False):
        return self._write(key, lambda: self.world.store.swap(key, data, version))

    def delete(self, key):
        self._write(key, lambda: self.world.store.delete(key))
