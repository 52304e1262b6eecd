"""Which generations run, so that the cache keeps to its budget."""

from collections import deque

from treadle.lm.engine.requests import Generation

HEADROOM = 64  # tokens that each running generation has room for when another starts, so that few are preempted


class Scheduler:
    """First come, first served. The oldest always runs, even if it alone is over the budget."""

    def __init__(self, budget: int, max_running: int, *, shares_prompts: bool) -> None:
        self._budget, self._max_running, self._shares_prompts = budget, max_running, shares_prompts
        self.waiting: deque[Generation] = deque()
        self.running: dict[
            Generation, tuple[int, int]
        ] = {}  # with its prompt's identity and length, oldest first

    def admit(self) -> None:
        needed = self._needed(HEADROOM) if self.waiting else 0
        while self.waiting and len(self.running) < self._max_running:
            generation, context = self.waiting[0], self.waiting[0].request.context
            prompt = hash(tuple(context)) if self._shares_prompts else id(generation), len(context)
            needed += _own_tokens(generation, HEADROOM) + (
                0 if prompt in self.running.values() else len(context)
            )
            if self.running and needed > self._budget:
                return
            self.running[self.waiting.popleft()] = prompt

    def preempt(self) -> list[Generation]:
        """Send the youngest back to wait until the rest have room for a token each. They keep what they have said."""
        preempted = []
        while len(self.running) > 1 and self._needed(1) > self._budget:
            self.remove(youngest := next(reversed(self.running)))
            self.waiting.appendleft(youngest)
            preempted.append(youngest)
        return preempted

    def remove(self, generation: Generation) -> None:
        if generation in self.running:
            del self.running[generation]
        elif generation in self.waiting:
            self.waiting.remove(generation)

    def _needed(self, ahead: int) -> int:
        """At most: prompts that only begin alike are counted in full."""
        prompts = sum(length for _, length in set(self.running.values()))
        return prompts + sum(_own_tokens(each, ahead) for each in self.running)


def _own_tokens(generation: Generation, ahead: int) -> int:
    return len(generation.tokens) + min(ahead, generation.left)
