"""FlashAttention's layout is checked anywhere, against a plain stand-in for the kernel. The kernel needs a GPU."""

from itertools import pairwise

import pytest
import torch
from helpers import CPU, make_learner, make_model, random_rows
from test_learner import difference, gradient
from test_sampler import gap
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from skillforge.episodes import Row
from skillforge.model import flash, loading
from skillforge.model.attention import Block
from skillforge.model.packing import Pack, Tree
from skillforge.model.sampler import TransformersSampler

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def plain_kernel(query, key, value, query_starts, key_starts, longest, deepest, *, scale, **_):
    outputs = []
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        own = [part[slice(*span)].transpose(0, 1) for part, span in ((query, queries), (key, keys), (value, keys))]
        assert own[0].shape[1] <= longest and own[1].shape[1] <= deepest
        mask = causal_lower_right(own[0].shape[1], own[1].shape[1])
        outputs.append(scaled_dot_product_attention(*own, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return (torch.cat(outputs),)


@pytest.mark.parametrize("max_keys", [1, 700, 10**6])
def test_paths_laid_end_to_end_attend_as_the_masked_tree_does(monkeypatch, max_keys):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", plain_kernel)
    monkeypatch.setattr(flash, "MAX_KEYS", max_keys)
    pack = Pack(Tree())
    for row in random_rows(0, 12):
        pack.add([], row.ids)
    torch.manual_seed(0)
    query, past = torch.randn(len(pack.ids), 4, 8), torch.randn(len(pack.ids), 2, 2, 8)
    tree, blocks = Block(pack.spans, CPU), flash.flash_blocks(pack.spans, CPU)
    queries = query.split([block.queries for block in blocks])
    outputs = [block.attend(own, past[block.nodes], 0.3) for block, own in zip(blocks, queries, strict=True)]
    assert difference(torch.cat(outputs), tree.attend(query, past[tree.nodes], 0.3)) < 1e-5
    assert all(len(block.nodes) <= max_keys or len(block.key_starts) == 2 for block in blocks)


@pytest.fixture
def calls(monkeypatch):
    made, attend = [], flash.FlashBlock.attend
    monkeypatch.setattr(flash.FlashBlock, "attend", lambda *args: made.append(1) or attend(*args))
    monkeypatch.setattr(flash, "MAX_KEYS", 700)
    return made


@on_gpu
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("recompute", ["on", "off"])
def test_the_kernels_gradient_is_that_of_plain_fp32(tmp_path, calls, kind, recompute):
    model = make_model(tmp_path, kind, initializer_range=0.1)
    for rows in (random_rows(0, 12), [Row([3, 4], [1], [0.0], [], [1.0], [1.0])]):
        exact = gradient(make_learner(model, pack=False), rows)
        assert difference(gradient(make_learner(model, precision="bf16", recompute=recompute), rows), exact) < 0.05
    assert calls


@on_gpu
def test_the_kernel_samples_with_plain_log_probabilities_across_turns(tmp_path, calls):
    model = make_model(tmp_path, initializer_range=0.1)
    sampler = TransformersSampler(loading.load_model(model, torch.bfloat16, torch.device("cuda")))
    prompts = [row.ids for row in random_rows(0, 12)]
    for _ in range(3):
        samples = sampler.sample(prompts, range(len(prompts)), 4, 1.0, stop=range(100))
        assert gap(model, prompts, samples, 1.0) < 0.1
        prompts = [prompt + sample.ids + [5, 6] for prompt, sample in zip(prompts, samples, strict=True)]
    assert calls
