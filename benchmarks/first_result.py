"""Seconds to the first result of a whole decoding loop under `jit`, from an empty cache and a warm one; peak memory."""

import os
import resource
import subprocess
import sys
import tempfile
import time

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name):
    import torch
    from model_workloads import TextGeneration
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401  (their import is not the model's memory)

    import anabranch as ab

    jit, imports = ab.jit, peak_megabytes()
    TextGeneration.name = name
    module = TextGeneration().eval()
    example, weights = module.example(), sum(w.nbytes for w in module.parameters()) / 2**20
    with torch.no_grad():
        start = time.perf_counter()
        tokens = jit(module, backend="native")(*example)
        seconds, peak = time.perf_counter() - start, peak_megabytes()
        assert torch.equal(tokens, module(*example))
    print(f"{seconds:.1f} s, peak memory {(peak - imports) / weights:.2f} times the weights")


def main():
    for name in MODELS:
        with tempfile.TemporaryDirectory() as cache:
            for state in ("empty", "warm"):
                print(f"{name}, {state} cache: ", end="", flush=True)
                subprocess.run(
                    [sys.executable, __file__, name], env={**os.environ, "ANABRANCH_CACHE": cache}, check=True
                )


if __name__ == "__main__":
    measure(sys.argv[1]) if len(sys.argv) > 1 else main()
