"""Families of unmodified transformers models, small and randomly initialised, with their loops in the graph."""

import pytest
import torch
import transformers as tf
from support import agree
from torch import nn

import anabranch as ab

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


class Wrapper(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function
        self.eval()

    def forward(self, *args):
        return self.function(self.model, *args)


def greedy(model, ids, limit):
    fresh, cache = ids, None
    for _ in range(limit):
        output = model(input_ids=fresh, attention_mask=torch.ones_like(ids), cache=cache, use_cache=True)
        fresh, cache = output.logits[:, -1].argmax(-1, keepdim=True), output.cache
        ids = torch.cat([ids, fresh], 1)
        if (fresh == 3).all():
            break
    return ids


def beams(model, ids, limit):
    cache, scores, fresh = tf.DynamicCache(config=model.config), torch.zeros(len(ids)), ids
    for _ in range(limit):
        totals = scores[:, None] + model(input_ids=fresh, cache=cache, use_cache=True).logits[:, -1].log_softmax(-1)
        scores, flat = totals.flatten().topk(3)
        parents, fresh = flat // totals.shape[1], (flat % totals.shape[1])[:, None]
        cache.reorder_cache(parents)
        ids = torch.cat([ids[parents], fresh], 1)
    return ids, scores


def transcribe(model, features, limit):
    encoded = model.model.encoder(features)
    tokens, cache = torch.ones(len(features), 1, dtype=torch.long), None
    while tokens.shape[1] <= limit:
        output = model(encoder_outputs=encoded, decoder_input_ids=tokens[:, -1:], cache=cache, use_cache=True)
        tokens, cache = torch.cat([tokens, output.logits[:, -1].argmax(-1, keepdim=True)], 1), output.cache
    return tokens


def prompts():
    return [(torch.randint(4, 20, shape), limit) for shape, limit in [((1, 4), 3), ((2, 1), 5), ((1, 3), 0)]]


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=20, num_key_value_heads=2, **SMALL))


def whisper():
    sizes = {
        f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 1), ("attention_heads", 2)]
    }
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = tf.WhisperConfig(vocab_size=20, d_model=16, num_mel_bins=4, max_source_positions=6, **sizes, **tokens)
    return tf.WhisperForConditionalGeneration(config)


def wav2vec2():
    convolutions = {
        "conv_dim": (8, 8),
        "conv_stride": (3, 2),
        "conv_kernel": (4, 2),
        "num_conv_pos_embedding_groups": 2,
    }
    return tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(num_conv_pos_embeddings=4, **convolutions, **SMALL))


def bert_with_hooks():
    model = tf.BertModel(tf.BertConfig(vocab_size=20, **SMALL))
    model(torch.ones(1, 1, dtype=torch.long), output_hidden_states=True)  # The first such call installs hooks.
    return model


FAMILIES = {
    "llama": (llama, greedy, prompts),
    "qwen2": (
        lambda: tf.Qwen2ForCausalLM(tf.Qwen2Config(vocab_size=20, num_key_value_heads=2, **SMALL)),
        greedy,
        prompts,
    ),
    "beam search": (
        lambda: tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=20, n_embd=16, n_layer=2, n_head=2)),
        beams,
        prompts,
    ),
    "whisper": (whisper, transcribe, lambda: [(torch.randn(n, 4, 12), limit) for n, limit in [(1, 3), (2, 5)]]),
    "vit": (
        lambda: tf.ViTModel(tf.ViTConfig(image_size=8, patch_size=4, **SMALL)),
        lambda model, x: model(x, interpolate_pos_encoding=True),
        lambda: [(torch.randn(shape),) for shape in [(1, 3, 8, 8), (2, 3, 12, 16)]],
    ),
    "wav2vec2": (wav2vec2, lambda model, x: model(x).logits, lambda: [(torch.randn(1, 50),), (torch.randn(2, 71),)]),
    "hidden states": (
        bert_with_hooks,
        lambda model, ids, _: model(ids, output_hidden_states=True),
        prompts,
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    torch.manual_seed(0)
    make, function, calls = FAMILIES[name]
    compiled = agree(Wrapper(make(), function), calls)
    assert not any(node.op.name == "opaque" for node in compiled._dispatcher.entries[0].executable.module.walk())


def test_hidden_states_need_no_eager_call_before():
    model, ids = llama().eval(), torch.tensor([[4, 5, 6]])
    compiled = ab.jit(model, backend="torch")
    with torch.no_grad():
        found = [run(ids, output_hidden_states=True).hidden_states for run in (compiled, compiled, model)]
    torch.testing.assert_close(found[:2], found[2:] * 2)
    assert compiled.captures == 1


def test_generating_with_a_static_cache():
    model, ids = llama().eval(), torch.tensor([[4, 5, 6]])

    def generate(ids):
        return model.generate(ids, max_new_tokens=3, cache_implementation="static")

    assert ab.jit(generate, backend="torch")(ids).tolist() == generate(ids).tolist()
