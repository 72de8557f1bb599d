"""What training needs on disk, and what happens when it is not there."""

import resource
from contextlib import contextmanager

import pytest
import torch
import transformers
from helpers import SMALL, episode, grpo_flags, make_learner, random_rows, weights_of

import train_grpo
import train_sft
from skillforge import files, saved
from skillforge import learner as disk
from skillforge.episodes import UserError
from skillforge.learner import check_setup, peak_bytes
from skillforge.runs import Run


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def trained(model, **changes):
    learner = make_learner(model, **changes)
    train_grpo.update(learner, random_rows(0), learner.flags)
    return learner


@contextmanager
def files_up_to(size):
    """Writing more fails in the system call, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("mode", [{}, {"lora_rank": 32}, {"adam_8bit": True}])
@pytest.mark.parametrize("limit", [1000, 100_000], ids=["tokenizer", "weights"])
def test_what_cannot_be_written_gives_one_clear_line(tiny, tmp_path, mode, limit):
    learner = trained(tiny, **mode)
    for save in learner.save_model, learner.save_optimizer:
        with pytest.raises(UserError, match=r"^cannot write .*GB free.*--resume$"), files_up_to(limit):
            save(tmp_path)


def test_a_failed_checkpoint_leaves_the_last_one_and_no_litter(warm, tmp_path):
    train_grpo.main(grpo_flags(warm, tmp_path, steps=1))
    with pytest.raises(UserError, match="cannot write"), files_up_to(100_000):
        train_grpo.main(grpo_flags(warm, tmp_path, resume=True))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]
    with pytest.raises(UserError, match="cannot write"), files.whole_folder(tmp_path / "config.json" / "best"):
        pass


def test_too_little_room_is_refused_before_weights_load(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "free_bytes", lambda _: 10**6)
    monkeypatch.delattr(disk, "load_model")
    with pytest.raises(UserError, match=r"will take 0\.00\d+ GB .* 0\.001 GB free"):
        train_grpo.main(grpo_flags(tiny, tmp_path / "grpo", dry_run=True))
    with pytest.raises(UserError, match="will take"):
        train_sft.main(train_sft.TrainSft(model=tiny, out=tmp_path / "sft", expert_episodes=2, **SMALL))
    lora, full = grpo_flags(tiny, lora_rank=2), grpo_flags(tiny)
    check_setup(lora, lora, tmp_path / "lora", steps=2)
    (tmp_path / "checkpoint").write_bytes(bytes(3 * 10**6))  # a resumed run has that much already
    check_setup(full, full, tmp_path, steps=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_stated_peak_is_the_real_one(warm, tmp_path, monkeypatch, dtype):
    sizes, drop = [], Run.drop_checkpoints

    def measure_and_drop(run, keep):
        sizes.append(size_of(tmp_path / "checkpoints") + size_of(tmp_path / "best"))
        drop(run, keep)

    monkeypatch.setattr(disk, "stored_dtype", lambda *_: dtype)
    monkeypatch.setattr(Run, "drop_checkpoints", measure_and_drop)
    monkeypatch.setattr(train_grpo, "play_each_once", lambda *_, **__: [episode(success=True)])
    flags = grpo_flags(warm, tmp_path, steps=4, save_every=2, valid_every=1)
    train_grpo.main(flags)
    assert len(sizes) == 2  # four best models, and no checkpoint for their sake
    assert peak_bytes(flags, flags, 4) < max(sizes) < peak_bytes(flags, flags, 4) + 600_000  # the rest is small files
    assert {weight.dtype for weight in weights_of(tmp_path / "final").values()} == {dtype}
    assert {weight.dtype for weight in weights_of(saved.checkpoints(tmp_path)[0]).values()} == {torch.float32}


def test_moments_that_were_stored_in_bf16_resume_in_fp32(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "stored_dtype", lambda *_: torch.bfloat16)
    first, second = trained(tiny), make_learner(tiny)
    first.save_optimizer(tmp_path)
    second.load_optimizer(tmp_path / "optimizer")
    for old, new in zip(first.optimizer.state.values(), second.optimizer.state.values(), strict=True):
        assert new["step"] == 1 and old["exp_avg"].dtype == new["exp_avg"].dtype == torch.float32
        assert all(torch.equal(new[name], old[name].bfloat16().float()) for name in ("exp_avg", "exp_avg_sq"))


def test_the_manuals_sum_for_a_7b_model(tmp_path, monkeypatch):
    shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    transformers.Qwen2Config(num_attention_heads=28, num_key_value_heads=4, **shape).save_pretrained(tmp_path)
    monkeypatch.setattr(disk, "pick_device", lambda _: torch.device("cuda"))
    flags = grpo_flags(tmp_path, precision="bf16")
    assert round(peak_bytes(flags, flags, 200) / 1e9) == 137
