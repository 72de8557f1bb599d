"""Games with Gymnasium's interface, such as GEM's, and TextArena's one-player games. Install the package yourself.

python envs.py play --env examples/gym_games.py --env-options package=gem game=game:GuessTheNumber-v0-easy
python envs.py play --env examples/gym_games.py --env-options package=textarena game=GuessTheNumber-v0

The rules of a game are its first observation, so give a model --history all, which keeps them in its prompt.
"""

import importlib
from pathlib import Path
from typing import Any

from skillforge import Benchmark, Step, Task, UserError, after_thinking

SEEDS = {"train": range(1000), "valid": range(1000, 1050), "test": range(2000, 2100)}  # a task is a seed of the game


class AsGymnasium:
    """TextArena hands out observations and the reward apart from its steps."""

    def __init__(self, game: Any) -> None:
        self.game = game
        self.seen = ""

    def _news(self) -> str:
        """Its observation is the whole game so far, and the prompt has the earlier turns already."""
        _, whole = self.game.get_observation()
        news = whole.removeprefix(self.seen).strip()
        self.seen = whole
        return news

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.game.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        done, _ = self.game.step(action)
        if not done:
            return self._news(), 0.0, False, False, {}
        rewards, facts = self.game.close()
        return facts[0].get("reason") or "", rewards[0], True, False, {}


class Game:
    def __init__(self, game: Any, seed: int) -> None:
        self.game = game
        self.seed = seed

    def reset(self) -> Step:
        observation, _ = self.game.reset(seed=self.seed)
        return Step(observation)

    def step(self, action: str) -> Step:
        """These games end with a reward of 1 for a win. If yours pays as it goes, add its rewards up here."""
        observation, reward, terminated, truncated, _ = self.game.step(action)
        done = terminated or truncated
        score = min(max(reward, 0), 1) if done else 0
        return Step(observation, done=done, success=score == 1, score=score)


class Games(Benchmark):
    instructions = "Play the game, by the rules that it gives you."
    max_turns = 20
    thread_safe = False  # both packages seed Python's one random generator

    def __init__(self, data: Path | None, package: str = "gem", game: str = "game:GuessTheNumber-v0-easy") -> None:
        super().__init__(data)
        try:
            self.package = importlib.import_module(package)
        except ImportError as error:
            raise UserError(f"cannot import {package} ({error}): pip install gem-llm, or textarena") from None
        self.name = game
        self.settings = {"package": package, "game": game}
        try:
            self.package.make(game)
        except ValueError as error:
            raise UserError(f"{package} cannot make the game {game} ({error}): check its name") from None

    def tasks(self, split: str) -> list[Task]:
        if split not in SEEDS:
            raise UserError(f"there is no split {split!r}: use train, valid or test")
        return [Task(str(seed), f"Win {self.name}.") for seed in SEEDS[split]]

    def start(self, task: Task) -> Game:
        game = self.package.make(self.name)
        return Game(AsGymnasium(game) if hasattr(game, "get_observation") else game, int(task.id))

    def reply_format(self, think: bool) -> str:
        return "Give your move in the form that the game asks for."

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        """The game finds the move in the reply itself."""
        return after_thinking(reply) or None
