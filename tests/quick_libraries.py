"""Work that the libraries would repeat hundreds of times in the tests, always with the same result, is done once."""

import copy
import ctypes
import dataclasses
import functools
import gc
import os
import sys
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@functools.cache
def compiled(text):
    return compile(text, "<string>", "exec")


@functools.cache
def speed_up_python():
    gc.set_threshold(200_000)  # importing torch makes a million objects, and hardly any garbage
    dataclasses.exec = lambda text, *scopes: exec(compiled(text), *scopes)  # each script writes its flags' __init__
    os.fsync = lambda descriptor: None  # no test cuts the power
    if sys.platform == "linux":  # keep freed memory, as a recipe does
        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
        mallopt(M_TRIM_THRESHOLD, 2**30)
        mallopt(M_MMAP_MAX, 0)


@functools.cache
def speed_up_tyro():
    """It works out anew how to read each of a script's hundred flags."""
    from tyro import _parsers

    handled, handle = {}, _parsers.handle_field

    def handle_once(field, **place):
        if dataclasses.is_dataclass(field.type_stripped):  # a group of flags
            return handle(field, **place)
        flag = repr([vars(field) | {"helptext": None}, place | {"parent_classes": None}])
        if flag not in handled:
            handled[flag] = handle(field, **place)
        argument = copy.copy(handled[flag])
        vars(argument)["field"] = field  # for its own help
        return argument

    _parsers.handle_field = handle_once


@functools.cache
def speed_up_transformers():
    import transformers

    transformers.PreTrainedConfig.__repr__ = object.__repr__  # each load spells the config out, for a log that is off
    loaded, load = {}, transformers.AutoTokenizer.from_pretrained

    def load_once(source, *args, **options):
        """Folders whose files say the same get the same tokenizer."""
        names = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
        if args or options or not Path(source, "tokenizer.json").is_file():
            return load(source, *args, **options)
        content = tuple(path.exists() and path.read_bytes() for path in (Path(source, name) for name in names))
        if content not in loaded:
            loaded[content] = load(source)
        tokenizer = copy.copy(loaded[content])
        tokenizer.name_or_path = str(source)
        return tokenizer

    transformers.AutoTokenizer.from_pretrained = load_once
