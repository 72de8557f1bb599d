"""Long skills are edited, never replaced (ours).

The teacher writes a rule, and may name lines to remove. The edit itself is made here, so that no reply can lose a line
which the failure had nothing to do with.
"""

import difflib
import re
from collections import Counter
from collections.abc import Sequence, Set

from skillforge.skills import Library, Skill
from skillforge.text import terms, words

LONG_LINES = 4  # a skill with this many lines is long
LONG_CHARACTERS = 800  # and so is one that a single reply could not hold
TOUCHED = 3  # the most lines that one edit can remove
LINE_CHARACTERS = 300  # a longer line is a paragraph, of which a failure touches only a part
REMOVE = re.compile(r"(?im)^\W*remove\W*:(.*)$")
_BULLET = re.compile(r"\s*[-*] ")


def is_long(skill: Skill) -> bool:
    lines = [line for line in skill.principle.splitlines() if line.strip()]
    return len(lines) >= LONG_LINES or len(skill.principle) > LONG_CHARACTERS


def _prose(lines: Sequence[str]) -> list[int]:
    """The places of the lines that hold advice: no heading, and no code."""
    places = []
    in_code = False
    for place, line in enumerate(lines):
        if line.lstrip().startswith(("```", "~~~")):
            in_code = not in_code
        elif not in_code and words(line) and not line.startswith("#"):
            places.append(place)
    return places


def touched(text: str, evidence: Set[str], of_other_tasks: Set[str]) -> list[int]:
    """The places of the lines that share most with the evidence, and name no other kind of task. The closest first."""
    lines = text.split("\n")
    own = {place: set(terms(lines[place])) for place in _prose(lines) if len(lines[place]) <= LINE_CHARACTERS}
    counts = Counter(word for line in own.values() for word in line)
    closeness = {
        place: sum(1 / counts[word] for word in sorted(line & evidence))
        for place, line in own.items()
        if len(line & evidence) >= 2 and line.isdisjoint(of_other_tasks)
    }
    return sorted(closeness, key=lambda place: -closeness[place])[:TOUCHED]


def _covers(text: str, line: str, share: float) -> bool:
    return len(set(terms(line)) & set(terms(text))) >= share * len(set(terms(line)))


def edited(text: str, rule: str, places: Sequence[int] = (), unwanted: Sequence[str] = ()) -> str:
    """The rule goes after the closest touched line, or in its place if it rewords it. Only touched lines can go."""
    lines = text.split("\n")
    if not places:
        return f"{text}\n\n{rule}" if rule else text
    gone = {place for place in places if any(_covers(named, lines[place], 0.8) for named in unwanted)}
    if _covers(rule, lines[places[0]], 0.5):
        gone.add(places[0])
    bullet = _BULLET.match(lines[places[0]])
    result = []
    for place, line in enumerate(lines):
        if place not in gone:
            result.append(line)
        if place == places[0] and rule:
            result.append(bullet[0] + rule if bullet else rule)
    return "\n".join(result)


def rebased(old: str, ours: str, theirs: str) -> str:
    """Two edits of `old` in one text. A line that either of them removed is gone."""
    lines = old.split("\n")
    gone: set[int] = set()
    added: list[list[str]] = [[] for _ in range(len(lines) + 1)]  # before each line, and at the end
    for edit in (theirs.split("\n"), ours.split("\n")):
        for change, start, end, first, last in difflib.SequenceMatcher(None, lines, edit, False).get_opcodes():
            if change != "equal":
                gone.update(range(start, end))
                added[start] += edit[first:last]
    kept = [[] if place in gone else [line] for place, line in enumerate(lines)]
    return "\n".join(line for new, own in zip(added, [*kept, []], strict=True) for line in new + own)


def diff(given: Library, forged: Library) -> str:
    """A unified diff of their live skills. Each is set against the given skill that it descends from."""
    before = {skill.id: skill for skill in given.live()}
    pairs = []
    for skill in sorted(forged.live(), key=lambda skill: skill.id not in before):
        origin = next((name for name in forged.lineage(skill) if name in before), None)
        pairs.append((before.pop(origin).principle if origin else "", skill.principle, skill.title))
    pairs += [(skill.principle, "", skill.title) for skill in before.values()]
    lines: list[str] = []
    for old, new, title in pairs:
        name = " ".join(title.split())
        lines += difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, n=1, lineterm="")
    return "".join(f"{line}\n" for line in lines)
