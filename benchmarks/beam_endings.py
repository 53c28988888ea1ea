"""What each way to end a beam search costs on t5-small, and how often it gives the text of `transformers`.

python -m benchmarks.beam_endings DATA/multi30k/val.en DATA/multi30k/val.de
"""

import sys
import time
from typing import Any

import fastseq

MODEL = "google-t5/t5-small"
PREFIX = "translate English to German: "
LINES, BATCH, BEAM, LONGEST = 200, 32, 4, 128
RULES: dict[str, dict[str, Any]] = {
    "transformers": {"ending": "transformers"},
    "horizon 1.5": {"horizon": 1.5},
    "exact": {},
}


def theirs(batches: list[list[str]]) -> list[str]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    texts = []
    for batch in batches:
        ids = model.generate(
            **tokenizer(batch, padding=True, return_tensors="pt"), num_beams=BEAM, max_new_tokens=LONGEST
        )
        texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
    return texts


def ours(model: Any, tokenizer: fastseq.Tokenizer, batches: list[list[str]], rule: dict[str, Any]) -> list[str]:
    texts = []
    for batch in batches:
        ids = tokenizer.encode_padded(batch)[0]
        found = fastseq.beam_search(model, ids, model.start_id, tokenizer.end_id, LONGEST, beam_size=BEAM, **rule)
        texts += [tokenizer.decode(best.ids).replace("<unk>", "") for (best,) in found]
    return texts


def main(sources: str, references: str) -> None:
    lines, wanted = (side[:LINES] for side in fastseq.read_parallel(sources, references))
    batches = [[PREFIX + line for line in lines[start : start + BATCH]] for start in range(0, len(lines), BATCH)]
    model = fastseq.from_pretrained(MODEL)
    tokenizer = fastseq.Tokenizer.from_pretrained(MODEL)
    results = {}
    for name, rule in RULES.items():
        began = time.perf_counter()
        results[name] = ours(model, tokenizer, batches, rule)
        print(f"{name:13} {time.perf_counter() - began:5.1f} s  {fastseq.bleu(results[name], wanted)}", flush=True)
    expected = theirs(batches)  # last, so that its threads run beside nothing that is timed
    for name, texts in results.items():
        print(f"{name:13} gives the same text on {sum(a == b for a, b in zip(texts, expected, strict=True))} lines")


if __name__ == "__main__":
    main(*sys.argv[1:])
