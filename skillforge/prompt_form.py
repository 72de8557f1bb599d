"""The flags that shape the agent's prompt. agent/prompts.py builds it."""

import re
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Literal

from skillforge import readers
from skillforge.errors import UserError
from skillforge.ranges import AtLeastOne, AtLeastZero

WORDING = "$instructions\n$format\n\nTask: $goal\n\n$skills\n\n$history\n\n$observation\n\n$actions"
FIELDS = re.findall(r"\$(\w+)", WORDING)


@dataclass(kw_only=True)
class TokenLimits:
    HEADING = "prompt"

    max_prompt_tokens: AtLeastOne = 4096
    """A prompt with more tokens than this loses its oldest turns."""
    max_reply_tokens: AtLeastOne = 512
    """The agent's reply is cut off after this many tokens."""


@dataclass(kw_only=True)
class PromptForm(TokenLimits):
    """How the agent is prompted. A trained model remembers its form, which becomes the default wherever it is used."""

    history: AtLeastZero | Literal["all"] = 5
    """N: each turn is a fresh prompt with the last N turns. all: a transcript, which is many times cheaper."""
    think: bool = True
    """Ask the agent to reason before it acts."""
    show_actions: bool = True
    """List the admissible actions in the prompt."""
    prompt: Path | None = None
    """A file of your own wording, with $instructions $format $goal $skills $history $observation $actions."""
    system_prompt: Path | None = None
    """A file with the agent's system prompt. Default: none, or the one in the model's chat template."""
    top_k: AtLeastZero = 6
    """Skills retrieved for an episode. 0: play without skills."""
    embedder: str | None = None
    """Retrieve skills by the cosine of this embedding model, such as intfloat/e5-base-v2. Default: BM25."""
    max_turns: AtLeastOne | None = None
    """An episode ends after this many turns. Default: the benchmark's limit."""

    def wording(self) -> Template:
        template = Template(readers.read_text(self.prompt) if self.prompt else WORDING)
        unknown = set(template.get_identifiers()) - set(FIELDS)
        if unknown:
            raise UserError(f"{self.prompt} has ${min(unknown)}: use ${', $'.join(FIELDS)}, or $$ for a dollar sign")
        if "observation" not in template.get_identifiers():
            raise UserError(f"{self.prompt} never shows the agent what it sees: add $observation")
        return template
