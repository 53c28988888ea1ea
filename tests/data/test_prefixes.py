import numpy as np

from fastseq.data.batches import ExampleBatches
from fastseq.data.prefixes import Prefixes


def texts_with(prefixes, count):
    return [np.r_[prefix, np.random.randint(1000, 2000, 10)] for prefix in prefixes for _ in range(count)]


def batches_of(texts, tokens, shares=True, epoch=0):
    lengths = list(map(len, texts))
    return list(
        ExampleBatches(range(len(texts)), lengths, list, 16, tokens, 0, Prefixes(texts) if shares else None)(epoch)
    )


def distinct_tokens(texts):
    return len({text[: end + 1].tobytes() for text in texts for end in range(len(text))})


def test_a_system_prompt_counts_once_and_leaves_the_shuffle_alone():
    texts = texts_with([np.arange(300)], 64)
    batches = batches_of(texts, 1024)
    plain = batches_of(texts, 1024, shares=False)
    assert [len(batch) for batch in batches] == [16] * 4
    assert max(map(len, plain)) == 3
    assert np.concatenate(batches).tolist() == np.concatenate(plain).tolist()


def test_questions_about_one_document_come_in_short_chunks():
    documents = [np.r_[np.arange(50), np.random.randint(0, 1000, 100)] for _ in range(40)]
    texts = texts_with(documents, 8)
    epochs = [batches_of(texts, 700, epoch=epoch) for epoch in range(2)]
    assert epochs[0] != epochs[1]
    for batches in epochs:
        assert sorted(np.concatenate(batches)) == list(range(len(texts)))
        counts = [distinct_tokens([texts[i] for i in batch]) for batch in batches]
        assert max(counts) <= 700
        assert sum(counts) < 0.3 * sum(map(len, texts))
        assert np.mean([len({i // 8 for i in batch}) for batch in batches]) > 3.5
