"""Two real ranks, with FSDP2 on the CPU; and real vLLM, where SKILLFORGE_TEST_VLLM names its Python."""

import os
import shutil

import on_ranks
import pytest
import torch
from families import make_family
from helpers import SMALL, as_args, rows_of, run, weights_of

from skillforge import files
from skillforge.model import SYNCED_TO_VLLM

VLLM = os.environ.get("SKILLFORGE_TEST_VLLM")
needs_vllm = pytest.mark.skipif(not VLLM, reason="SKILLFORGE_TEST_VLLM is not set")
VLLM_ENV = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def test_two_ranks_with_uneven_rows_get_the_gradients_of_one(tiny, tmp_path):
    run("tests/on_ranks.py", "save_gradients", tiny, tmp_path / "two.pt", ranks=2)
    two, one = torch.load(tmp_path / "two.pt"), on_ranks.gradients(tiny)
    for name in on_ranks.CASES:
        expected = one[name if name in ("lora", "4-bit") else "full"]
        errors = [((a - b).norm() / b.norm()).item() for a, b in zip(two[name], expected, strict=True)]
        assert len(errors) == 3 and max(errors) < 1e-4, (name, errors)


def test_an_error_on_one_rank_ends_the_job(warm, tmp_path):
    result = run("tests/on_ranks.py", "fail_on_one_rank", warm, tmp_path, ranks=2, check=False)
    assert result.returncode != 0 and "ZeroDivisionError" in result.stderr


def test_gloo_is_done_with_python_before_python_shuts_down(tmp_path):
    run("tests/gloo_at_exit.py", tmp_path, ranks=2)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["['freed']"] * 2


def test_ranks_hold_one_library_and_resume_on_two_or_on_one(warm, tmp_path, api):
    run("tests/on_ranks.py", "train_whole_and_broken", warm, tmp_path, api.url, ranks=2)
    first, second = files.read_json(tmp_path / "libraries.json")["whole"]
    assert first == second and len(first) == len({skill[0] for skill in first}) > 18
    shutil.copytree(tmp_path / "broken", tmp_path / "alone")
    run("tests/on_ranks.py", "resume_broken", warm, tmp_path / "broken", api.url, ranks=2)
    on_ranks.resume_broken(warm, tmp_path / "alone", api.url)
    whole, halfway = weights_of(tmp_path / "whole/final"), weights_of(tmp_path / "whole/checkpoints/step-000002")
    moved = sum((whole[name] - halfway[name]).abs().sum() for name in whole)
    for folder, tolerance in ("broken", 0), ("alone", 1e-3):
        resumed = weights_of(tmp_path / folder / "final")
        assert moved > 0 and sum((whole[name] - resumed[name]).abs().sum() for name in whole) <= tolerance * moved
        assert rows_of(tmp_path / folder / "samples.jsonl") == rows_of(tmp_path / "whole" / "samples.jsonl")
        library, expected = (files.read_json(tmp_path / name / "final/skills.json") for name in (folder, "whole"))
        assert library == expected


@needs_vllm
@pytest.mark.parametrize(
    "mode", [{}, {"lora_rank": 4}, {"lora_rank": 4, "load_in_4bit": True}], ids=["full", "lora", "4-bit"]
)
def test_real_vllm_trains_on_two_ranks(warm, tmp_path, mode):
    settings = {
        "steps": 4,
        "tasks_per_step": 8,
        "lr": 1.5e-2 if mode else 1e-3,
        "valid_every": 4,
        "forge_every": 2,
        "teacher_tokens": 8,
    }
    args = as_args(model=warm, out=tmp_path, sampler="vllm", retire_below=0, **SMALL | settings | mode | {"top_k": 1})
    run("train_grpo.py", *args, ranks=2, python=VLLM, env=VLLM_ENV)
    metrics = rows_of(tmp_path / "metrics.jsonl")
    assert len(metrics) == 4 and max(row["gap"] for row in metrics) < 1e-3 < metrics[-1]["kl"]
    assert not metrics[1]["teacher_failed"] and rows_of(tmp_path / "teacher.jsonl")


@needs_vllm
def test_vllm_is_stale_without_the_sync_or_the_reset(tiny, tmp_path):
    run("tests/on_ranks.py", "stale_vllm", tiny, tmp_path / "found.json", python=VLLM, env=VLLM_ENV)
    found = files.read_json(tmp_path / "found.json")
    gaps = found["gaps"]
    assert max(gaps["more than one batch"], gaps["start"], gaps["synced"]) < 1e-3, gaps
    assert min(gaps["no sync"], gaps["no reset"]) > 0.05, gaps
    assert found["first"] == found["again"] and len(set(map(tuple, found["first"]))) == 4
    assert found["stopped"] == found["first"][0][:1]


@needs_vllm
def test_vllm_follows_the_learner_in_each_family(tmp_path):
    for family in SYNCED_TO_VLLM:
        make_family(tmp_path / family, family)
    run("tests/on_ranks.py", "vllm_follows_each", tmp_path, *SYNCED_TO_VLLM, python=VLLM, env=VLLM_ENV)
    for family, gaps in files.read_json(tmp_path / "gaps.json").items():
        stale, synced, by_adapter = zip(*gaps, strict=True)
        assert max(synced) < 1e-3 and min(stale) > 0.02 and by_adapter == (True, True, False), (family, gaps)


@needs_vllm
def test_vllm_plays_a_saved_adapter_on_4_bits(tiny, tmp_path):
    run("tests/on_ranks.py", "vllm_plays_a_saved_adapter_on_4_bits", tiny, tmp_path, python=VLLM, env=VLLM_ENV)


@needs_vllm
@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_pinned_vllm_suspends_expandable_segments_under_either_name(variable):
    environment = VLLM_ENV | {variable: "expandable_segments:True"}
    run("tests/on_ranks.py", "vllm_suspends_expandable_segments", python=VLLM, env=environment)
