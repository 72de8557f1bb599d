"""What a recipe says before it starts, and how long it has to go."""

import math
import time

from skillforge.recipes.request import Request
from skillforge.recipes.routing import Stage

_PURPOSES = {
    "warm-up": "teach the model the form of the task, from an expert's episodes",
    "pre-retirement": "try the seed skills, and retire the worst",
    "cold start": "learn from the wins of that trial",
    "trainer": "train by GRPO",
    "evaluation": "play the held-out tasks",
    "rival": "play the held-out tasks",
}
_SAME_WORK = ("seed", "device", "precision")  # any other flag may change how the time divides among the stages


class Forecast:
    def __init__(self, request: Request, stages: list[Stage]) -> None:
        recipe = request.recipe
        same_flags = all(flag.name in _SAME_WORK for flag in request.flags)
        as_measured = same_flags and request.model == recipe.model and not (request.resume or request.ablate)
        self.minutes = recipe.minutes if as_measured else {}
        self.stages = stages
        self.began = time.monotonic()

    def opening(self) -> str:
        lines = [f"{len(self.stages)} stages will run:"]
        for number, stage in enumerate(self.stages, 1):
            lines.append(f"{number:>3}. {stage.folder:<20}{_PURPOSES[stage.role]}")
        if self.minutes:
            lines.append(f"That takes about {sum(self.minutes.values()):.0f} min on one ordinary CPU core.")
        return "\n".join(lines)

    def heading(self, stage: Stage) -> str:
        """The time left is the recipe's own, scaled by this machine's pace so far. Each stage has a bar for its own."""
        done = self.stages.index(stage)
        heading = f"Stage {done + 1} of {len(self.stages)}: {stage.folder}"
        if not (self.minutes and done):
            return heading
        expected = [self.minutes[each.folder] for each in self.stages]
        pace = (time.monotonic() - self.began) / 60 / sum(expected[:done])
        return f"{heading}. About {math.ceil(pace * sum(expected[done:]))} min left in all."
