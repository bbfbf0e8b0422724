"""Greedy text generation as one graph: the model, its cache and the loop. Usage: generate_text.py [PROMPT] [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anabranch as ab

prompt = sys.argv[1] if len(sys.argv) > 1 else "The ferry left the harbour before dawn, and"
name = sys.argv[2] if len(sys.argv) > 2 else "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@ab.jit
def generate(ids, limit):
    fresh, cache = ids, None
    for _ in range(limit):
        output = model(input_ids=fresh, cache=cache, use_cache=True)
        fresh, cache = output.logits[:, -1].argmax(-1, keepdim=True), output.cache
        ids = torch.cat([ids, fresh], dim=1)
        if fresh == model.config.eos_token_id:
            break
    return ids


with torch.no_grad():
    print(tokenizer.decode(generate(tokenizer(prompt, return_tensors="pt").input_ids, 20)[0]))
