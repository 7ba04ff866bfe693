"""Run a frozen text encoder once, cache its ragged hidden states, and replay them as shuffled, padded batches.

Needs torch and transformers, and downloads the model (90 MB) from huggingface.co. The text is the part of the
Python Language Reference that ships with Python for `help()`, by the Python Software Foundation.
"""

import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

import shufcache as sc

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModel.from_pretrained(MODEL).requires_grad_(False)

paragraphs = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
texts = [text for text in dict.fromkeys(paragraphs) if text.endswith(".")][:128]


def encode(texts):
    """Hidden states of shape (texts, tokens, 384), and a mask that is true where a token is not padding."""
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
    return model(**inputs).last_hidden_state, inputs["attention_mask"].bool()


def records():
    """One record for each text, as long as that text: no padding is stored."""
    for text in texts:
        hidden, mask = encode([text])
        yield {"text": text, "hidden": hidden[0], "mask": mask[0]}


# With no path the cache is temporary. With one it lasts, and is rebuilt when `key` changes.
with sc.cache(records, key=MODEL) as data:
    start = time.perf_counter()
    data.adapt()
    print(f"First pass:   {1000 * (time.perf_counter() - start):7.1f} ms, {data.info().nbytes / 1e6:.1f} MB on disk")

    start = time.perf_counter()
    shapes = [tuple(batch["hidden"].shape) for batch in data.padded_batch(32)]
    print(f"Cached epoch: {1000 * (time.perf_counter() - start):7.1f} ms, in batches of {shapes[0]}, {shapes[1]}, ...")

    # The next epoch groups the texts differently. Each batch is what the model gives for that group.
    checked = 0
    for batch in data.padded_batch(32):
        hidden, mask = encode(batch["text"])
        torch.testing.assert_close(batch["mask"], mask)
        torch.testing.assert_close(batch["hidden"], hidden * mask[..., None], atol=1e-4, rtol=0)
        checked += len(hidden)
    print(f"{checked} of {len(texts)} replayed texts match the model's own output")
