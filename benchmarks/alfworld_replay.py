"""Replay an evaluation's winning episodes in the official ALFWorld engine, and count those that win there too.

    python benchmarks/alfworld_replay.py --episodes runs/alfworld-cpu/test-grpo/episodes.jsonl --games json_2.1.1

It needs `pip install alfworld==0.4.2` in an environment of its own, and imports nothing from this project.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any


def replay(engine: Any, turns: list[dict[str, Any]]) -> tuple[bool, bool]:
    """Whether the actions win, and whether the engine said all that the model was told."""
    state = engine.reset()
    same = state.feedback.strip() == turns[0]["observation"]
    for turn in turns:
        if not turn["action"]:  # a malformed reply never reached the game
            continue
        state = engine.step(turn["action"])[0]
        if state.feedback.strip() != turn["result"].strip():
            same = False
    return bool(state["won"]), same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=Path, required=True, help="written by evaluate.py")
    parser.add_argument("--games", type=Path, required=True, help="the folder that holds the splits")
    flags = parser.parse_args()

    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

    wins = defaultdict(list)
    for line in flags.episodes.read_bytes().splitlines():
        episode = json.loads(line)
        if episode["success"]:
            wins[episode["task"]["id"]].append(episode["turns"])
    engine = None
    total = 0
    total_won = 0
    total_same = 0
    for task, plays in wins.items():
        game = str(flags.games / task / "game.tw-pddl")
        if engine is None:  # each new engine leaks memory, so one plays all games
            engine = textworld.start(game, textworld.EnvInfos(won=True), wrappers=[AlfredDemangler()])
        else:
            engine.load(game)
        distinct = {json.dumps(turns): turns for turns in plays}
        for turns in distinct.values():
            won, same = replay(engine, turns)
            copies = plays.count(turns)
            total += copies
            if won:
                total_won += copies
            if same:
                total_same += copies
            if not (won and same):
                print(f"{task}: won {won}, same text {same}")
    print(f"of {total} wins, {total_won} win in the official engine, and {total_same} have the same text at every turn")


if __name__ == "__main__":
    main()
