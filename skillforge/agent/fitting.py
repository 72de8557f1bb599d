"""What gives way when a prompt is too long even without its history."""

from typing import Any

from skillforge.library.skill import Skill, as_prompt, describe
from skillforge.text import shorten


def _without_one(skills: list[Skill], goal: str) -> list[Skill]:
    """The last in rank goes, unless one is over twice as long as all the others together."""
    lengths = [len(describe(skill, goal)) for skill in skills]
    place = lengths.index(max(lengths)) if max(lengths) > sum(lengths) * 2 / 3 else len(skills) - 1
    return skills[:place] + skills[place + 1 :]


def shrink(dialogue: Any, parts: dict[str, str]) -> None:
    """Take from the longest part until the Dialogue's prompt fits. Skills go whole: half a rule can mislead."""
    episode = dialogue.episode
    skills = dialogue.shown
    while dialogue.size() > dialogue.form.max_prompt_tokens:
        longest = max(parts, key=lambda name: len(parts[name]))
        if skills and (longest == "skills" or len(parts[longest]) < 50):
            skills = _without_one(skills, episode.task.goal)
            parts["skills"] = as_prompt(skills, episode.task.goal)
        elif len(parts[longest]) < 50:
            raise ValueError("the goal and instructions alone fill the prompt: raise --max-prompt-tokens")
        else:
            parts[longest] = shorten(parts[longest], len(parts[longest]) * 3 // 4)
        dialogue.render([], parts)
    if not episode.turns:  # a skill that the first prompt lacks stays out, and gets no credit
        dialogue.shown = skills
        dialogue.skills = parts["skills"]
        shown_ids = [skill.id for skill in skills]
        episode.dropped_ids = [skill_id for skill_id in episode.skill_ids if skill_id not in shown_ids]
        episode.skill_ids = shown_ids
