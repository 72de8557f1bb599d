"""Load a model's tokenizer, and take its chat template apart."""

from typing import Any

from skillforge import locating
from skillforge.errors import UserError


def load_tokenizer(source: str) -> Any:
    import transformers

    if locating.is_url(source):
        raise UserError(f"{source} is a URL, and this command needs the weights: give a hub name or a folder")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(locating.locate(source))
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot load the model {source} ({cause}): check its name, and the network") from None
    if not tokenizer.chat_template:
        raise UserError(f"{source} has no chat template: use an instruction-tuned model")
    return tokenizer


def _check_channels(text: str, source: str) -> None:
    """We know reasoning only inside <think> </think>. In a channel it would be taken for the reply."""
    if "<|channel|>" in text or "<|message|>" in text:  # gpt-oss
        raise UserError(f"{source} replies in channels, which only a server takes apart: serve it, and give its URL")
    if "<|think|>" in text:  # Gemma 4
        raise UserError(f"{source} reasons in a channel, which only a server takes apart: add --no-think, or serve it")


def template_pieces(tokenizer: Any, think: bool) -> list[list[int]]:
    """The ids before the first message, between a reply and the next message, and after a message."""
    markers = [
        {"role": "user", "content": "@first@"},
        {"role": "assistant", "content": "@reply@"},
        {"role": "user", "content": "@second@"},
    ]
    text = tokenizer.apply_chat_template(markers, tokenize=False, add_generation_prompt=True, enable_thinking=think)
    _check_channels(text, tokenizer.name_or_path)
    before = text.split("@first@")[0]
    between = text.split("@reply@")[1].split("@second@")[0]
    after = text.split("@second@")[1]
    return [tokenizer.encode(piece, add_special_tokens=False) for piece in (before, between, after)]
