"""Keeping several volumes' cuts in step, so that they prove one and the same instant."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from snapshots.errors import NotConsistent
from volumes.pausing.pauser import CannotPause, Pause, Pauser

Agree = Callable[[bool], bool]
"""Waits until every cut has given its answer, and says whether all were true."""


def alone(answer: bool) -> bool:
    return answer


@contextmanager
def paused_together(pauser: Pauser, agree: Agree, *, last: bool) -> Iterator[Pause]:
    """Every volume of a round is held at one moment. Each may then go on by itself.

    One whose instant may come just before its pause goes `last`, while the others are held.
    """
    agree(True)  # so that none is held while another gets ready
    if last and not agree(True):
        raise CannotPause("another volume of the pod could not be held")
    with ExitStack() as stack:
        try:
            pause = stack.enter_context(pauser.paused())
        except CannotPause:
            agree(False)
            raise
        if not (agree(True) and (last or agree(True))):
            pause.give_up("another volume of the pod could not be held")
        yield pause


class Abandoned(NotConsistent):
    """Another volume's cut failed."""


class Lockstep:
    """A barrier with a vote. Its waiters wake every second, so that none is taken for stuck."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._changed = threading.Condition()
        self._answers: list[bool] = []
        self._abandoned = False

    def agree(self, answer: bool) -> bool:
        with self._changed:
            answers = self._answers
            answers.append(answer)
            if len(answers) == self._count:
                self._answers = []
                self._changed.notify_all()
            while len(answers) < self._count:
                if self._abandoned:
                    raise Abandoned("Another volume of the pod could not be saved.")
                self._changed.wait(1)
            return all(answers)

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()
