"""A small curator's warm-up, for train_sft.py: the benchmark's expert solves, and a script curates."""

import random
from dataclasses import fields

from skillforge.benchmark import Benchmark
from skillforge.config import Common
from skillforge.episodes import Episode, Reply, UserError
from skillforge.prompts import Tokens
from skillforge.rollout import ExpertPlayer
from skillforge.skillos import task_groups
from skillforge.skillos.curation import DELETE, INSERT, UPDATE, markdown, write_call
from skillforge.skillos.memories import MEMORIES
from skillforge.skillos.streams import Stream, Visit, episodes_of, play_streams
from skillforge.skills import Library, Skill
from skillforge.stream_flags import Curating

SHOWN_LENGTH = 6  # tasks in a stream


def demonstration(library: Library, shown: list[Skill], lessons: list[Skill], rng: random.Random) -> str:
    """One reply. It draws evenly among the valid kinds of call: which is wise is left to GRPO."""
    names = {skill.title for skill in library.live()}
    new = [lesson for lesson in lessons if lesson.title not in names]
    inserts = [write_call(INSERT, skill_name=lesson.title, content=markdown(lesson)) for lesson in new]
    replies = ["\n".join(inserts)] if inserts else []
    if shown:
        old = rng.choice(shown)
        learned = {lesson.title: lesson for lesson in lessons}
        replies.append(write_call(UPDATE, skill_name=old.title, new_content=markdown(learned.get(old.title, old))))
        replies.append(write_call(DELETE, skill_name=old.title))
    return rng.choice(replies or [""])


def demonstrations(benchmark: Benchmark, tokens: Tokens, common: Common, count: int) -> list[Episode]:
    """Each of the script's replies is one episode."""

    def write(visits: list[Visit]) -> list[Reply]:
        replies = []
        for visit in visits:
            lessons = benchmark.lessons(visit.episode)
            text = demonstration(visit.library, visit.shown, lessons, random.Random(visit.seed))
            replies.append(Reply(text, [*tokens.encode(text), tokens.end], prompt=tokens.opening(visit.request)))
        return replies

    flags = Curating(**{field.name: getattr(common, field.name) for field in fields(Common)})
    draw = task_groups.by_type(benchmark.tasks(benchmark.train_split), SHOWN_LENGTH)
    rng = random.Random(flags.seed)
    streams: list[Stream] = []
    while sum(len(stream.tasks) for stream in streams) < count:
        streams.append(Stream(draw(rng), rng.getrandbits(62), rng.getrandbits(62)))
    play_streams(benchmark, streams, ExpertPlayer(benchmark, tokens), MEMORIES["curator"], write, flags)
    for episode in episodes_of(streams):
        if episode.error:
            raise UserError(f"the expert's episode ended in an error ({episode.error}): mend the benchmark")
    episodes = [visit.as_episode() for stream in streams for visit in stream.visits]
    return episodes[:count]
