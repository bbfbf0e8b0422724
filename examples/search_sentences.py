"""Finds the sentence nearest to a question with MiniLM. One graph serves every batch, length and padding."""

import torch
from transformers import AutoModel, AutoTokenizer

import anabranch as ab

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME, dtype=torch.float32).eval()


@ab.jit
def embed(ids, mask):
    hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1), dim=-1)


@torch.no_grad()
def vectors(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return embed(batch.input_ids, batch.attention_mask)


sentences = ["A heron stood in the shallows.", "The last ferry leaves at nine.", "Please sign the lease by Friday."]
question = "When can I take the boat?"
print(question, "->", sentences[(vectors(sentences) @ vectors([question])[0]).argmax()])
print("captures:", embed.captures)
