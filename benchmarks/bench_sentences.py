"""Sentence embeddings of the SMS Spam Collection, by all-MiniLM-L6-v2, which is downloaded from Hugging Face."""

import numpy as np
import onnxruntime
import pandas as pd
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.bench_search import compare
from benchmarks.harness import DATA, print_header
from nearkin import KNeighborsClassifier

MODEL = "Xenova/all-MiniLM-L6-v2"


def embedded(texts):
    """Unit vectors, from the mean over each text's tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    network = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    vectors = np.empty((len(texts), 384), np.float32)
    for batch in np.array_split(np.argsort([len(text) for text in texts]), len(texts) // 32):
        tokens = tokenizer.encode_batch([texts[row] for row in batch])
        ids, mask = np.array([each.ids for each in tokens]), np.array([each.attention_mask for each in tokens])
        states = network.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        vectors[batch] = (states * mask[:, :, None]).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    if not DATA.is_dir():
        print("\nSentence embeddings need the data sets in ../shared.")
        return
    table = pd.read_csv(DATA / "sms_spam.csv")
    vectors = embedded(table.text.tolist())
    print_header("Sentences: fit + query, in seconds", "stored x columns, queries, k", "nearkin", "lead", "peers")
    compare(f"4,000 x 384, {len(vectors) - 4000:,}, 5", vectors[:4000], vectors[4000:], 5)
    compare(f"{len(vectors):,} x 384, {len(vectors):,}, 5", vectors, vectors, 5)
    model = KNeighborsClassifier(metric="cosine").fit(vectors[:4000], table.label[:4000])
    print(f"\n5-NN by cosine labels {model.score(vectors[4000:], table.label[4000:]):.3f} of the held-out texts right.")


if __name__ == "__main__":
    main()
