"""Every architecture of one kind in `transformers`, shrunk and with random weights, under `ab.jit` against eager.

Sizes change from call to call. One that cannot be built at this size, or that eager cannot run, is left out.
"""

import argparse
import gc
import statistics
import time
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import anabranch as ab

KINDS = {
    "language": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "vision": (transformers.AutoModel, modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES),
}
# Each value, with the names that configurations have for it.
SETTINGS = {
    0: "pad_token_id",
    1: "bos_token_id topk_group first_k_dense_replace",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_key_value_heads eos_token_id
        num_experts_per_tok n_group linear_num_key_heads""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        linear_num_value_heads""",
    8: "num_experts n_routed_experts num_local_experts mamba_n_heads",
    32: "mamba_chunk_size chunk_size rotary_dim",
    64: "head_dim mamba_d_head linear_key_head_dim linear_value_head_dim",
    128: "moe_intermediate_size",
    256: "hidden_size d_model n_embd embed_dim dim shared_expert_intermediate_size",
    512: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim max_position_embeddings",
    2000: "vocab_size",
}
MOST_WEIGHTS, MOST_PIXELS = 50_000_000, 400


def small_configuration(name: str):
    usual = transformers.AutoConfig.for_model(name).to_dict()
    if "depths" in usual:  # A pyramid keeps its widths.
        return transformers.AutoConfig.for_model(name, depths=[min(depth, 2) for depth in usual["depths"]])
    chosen = {key: value for value, keys in SETTINGS.items() for key in keys.split() if key in usual}
    chosen = {key: value for key, value in chosen.items() if not isinstance(usual[key], (list, dict))}
    if "kv_lora_rank" in usual:
        chosen.pop("head_dim", None)
        chosen |= {"kv_lora_rank": 64, "q_lora_rank": 64, "num_key_value_heads": 4}
    if usual.get("layer_types"):
        chosen["layer_types"] = (2 * list(dict.fromkeys(usual["layer_types"])))[:2]
    return transformers.AutoConfig.for_model(name, **chosen)


def prepare(kind: str, name: str, trains: bool):
    """The forward pass, a function that makes one whole call through it, and the inputs."""
    builder, configuration = KINDS[kind][0], small_configuration(name)
    with torch.device("meta"):
        weights = sum(each.numel() for each in builder.from_config(configuration).parameters())
    side = getattr(configuration, "image_size", None) or 160
    space = side if isinstance(side, (list, tuple)) else (side, side)
    if weights > MOST_WEIGHTS or max(space) > MOST_PIXELS:
        raise ValueError("it is too large")
    model = builder.from_config(configuration).float().eval()
    trained = [each for each in model.parameters() if each.requires_grad]

    def forward(x):
        return model(input_ids=x, use_cache=False).logits if kind == "language" else model(pixel_values=x)[0]

    def call(run, x):
        torch.manual_seed(0)
        if not trains:
            return run(x)
        gradients = torch.autograd.grad(run(x).sin().mean(), trained, allow_unused=True)
        return torch.cat([each.flatten()[:1000] for each in gradients if each is not None])

    if kind == "language":
        return forward, call, [torch.randint(5, 1000, (3, length)) for length in (50, 70, 61, 66, 57)]
    return forward, call, [torch.randn(batch, 3, *space) for batch in (2, 1, 2)]


def seconds(call, run, x) -> float:
    start = time.perf_counter()
    call(run, x)
    return time.perf_counter() - start


def lead(kind: str, name: str, trains: bool) -> float | None:
    try:
        forward, call, inputs = prepare(kind, name, trains)
        wanted = [call(forward, x) for x in inputs[:2]]
    except Exception:
        return None
    compiled = ab.jit(forward)
    try:
        first = seconds(call, compiled, inputs[0])
    except ab.CaptureError as error:
        print(f"{name:26} refused: {str(error).splitlines()[0]}", flush=True)
        return None
    for x, want in zip(inputs, wanted, strict=False):
        torch.testing.assert_close(call(compiled, x), want, rtol=1e-3, atol=1e-3 * want.abs().max().item() + 1e-30)
    eager, ours = (statistics.median(seconds(call, run, x) for x in inputs * 2) for run in (forward, compiled))
    print(f"{name:26} {eager * 1e3:9.1f} {eager / ours:6.2f} {first:13.1f} {compiled.captures:9}", flush=True)
    return eager / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("names", nargs="*", help="model types, such as mixtral; all by default")
    parser.add_argument("--train", action="store_true", help="time the forward and the backward pass")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(options.train)
    print(f"{'':26} {'eager, ms':>9} {'lead':>6} {'first call, s':>13} {'captures':>9}")
    leads = []
    for name in options.names or KINDS[options.kind][1]:
        torch.manual_seed(0)
        leads += filter(None, [lead(options.kind, name, options.train)])
        gc.collect()
    print(f"{len(leads)} architectures: geometric mean {statistics.geometric_mean(leads):.2f}, least {min(leads):.2f}")


if __name__ == "__main__":
    main()
