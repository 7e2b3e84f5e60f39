"""Generates text with GPT-2 split over the ranks, and checks the tokens against one process.

shmemrun -n 2 examples/torch/tensor_parallel_generation.py --backend shmem

Needs `pip install transformers`. Each rank keeps a shard of the attention heads, of the MLPs and
of the vocabulary, so a token takes two all_reduce calls per layer and one all_gather.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoTokenizer, GPT2LMHeadModel

import shmem.torch  # noqa: F401


def get_shard(tensor: torch.Tensor, dim: int) -> nn.Parameter:
    return nn.Parameter(tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous())


def split_columns(layer: nn.Module, parts: int = 1) -> None:
    """Keep this rank's outputs, in each of `parts` fused projections."""
    layer.weight = nn.Parameter(get_shard(layer.weight.unflatten(-1, (parts, -1)), -1).flatten(-2))
    layer.bias = nn.Parameter(get_shard(layer.bias.unflatten(-1, (parts, -1)), -1).flatten(-2))
    layer.nf = len(layer.bias)


def split_rows(layer: nn.Module) -> None:
    """Keep this rank's inputs, and add up the ranks' partial outputs."""
    layer.weight = get_shard(layer.weight, 0)
    if dist.get_rank():
        layer.bias = nn.Parameter(torch.zeros_like(layer.bias))
    layer.register_forward_hook(lambda _, inputs, output: dist.all_reduce(output))


class SplitVocabulary(nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.tokens = len(weight)
        padding = -self.tokens % dist.get_world_size()
        self.weight = get_shard(nn.functional.pad(weight, (0, 0, 0, padding)), 0)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        local_logits = nn.functional.linear(hidden, self.weight)
        logits = local_logits.new_empty(dist.get_world_size(), *local_logits.shape)
        dist.all_gather_single(logits.flatten(0, 1), local_logits)
        return logits.movedim(0, -2).flatten(-2)[..., : self.tokens]


def parallelize_model(model: GPT2LMHeadModel) -> None:
    size = dist.get_world_size()
    if model.config.n_head % size:
        raise SystemExit(f"the number of ranks must divide the {model.config.n_head} heads")
    for block in model.transformer.h:
        split_columns(block.attn.c_attn, parts=3)
        block.attn.num_heads //= size
        block.attn.split_size //= size
        split_rows(block.attn.c_proj)
        split_columns(block.mlp.c_fc)
        split_rows(block.mlp.c_proj)
    model.lm_head = SplitVocabulary(model.lm_head.weight)


@torch.no_grad()
def generate_tokens(model: GPT2LMHeadModel, prompt: dict, count: int) -> tuple[list[int], float]:
    """Return the greedy continuation, and the seconds per token."""
    for length in (2, count):  # the first run warms up
        start = time.perf_counter()
        tokens = model.generate(
            **prompt,
            min_new_tokens=length,
            max_new_tokens=length,
            do_sample=False,
            pad_token_id=model.config.eos_token_id,
        )
    return tokens[0].tolist(), (time.perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="shmem", choices=["shmem", "gloo"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 name or path")
    parser.add_argument("--prompt", default="The quickest way to share memory is")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")

    dist.init_process_group(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt")
    model = GPT2LMHeadModel.from_pretrained(options.model).eval()
    if rank == 0:
        expected, serial_seconds = generate_tokens(model, prompt, options.tokens)

    parallelize_model(model)
    tokens, seconds = generate_tokens(model, prompt, options.tokens)
    dist.barrier()
    dist.destroy_process_group()

    if rank == 0:
        print(tokenizer.decode(tokens))
        if tokens != expected:
            raise SystemExit(f"a single process generated: {tokenizer.decode(expected)}")
        print("The tokens match those of a single process.")
        print(f"one process: {serial_seconds * 1e3:.2f} ms per token")
        print(f"{options.backend}, {size} ranks: {seconds * 1e3:.2f} ms per token")


if __name__ == "__main__":
    main()
