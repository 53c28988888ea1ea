"""LoRA in every model, adapters in PEFT's format, and blocks that run again in backward."""

import copy
import json
import shutil

import numpy as np
import pytest

import fastseq
from fastseq import add_lora, load_adapter, merge_lora, save_adapter
from fastseq.optim.frozen import is_frozen
from tests.helpers import FIXTURES, ROOT, SMOLLM, assert_close, assert_same_bits, from_hub, lively, normal, slow
from tests.models import catalog
from tests.models.catalog import FAMILIES

IDS = [[3, 4, 5, 6, 7, 2]]
KINDS = "former", "xl", "gpt", "bert", "mpnet", "bart", "llama", "qwen", "mistral", "gemma", "vlm"
WITH_BLOCKS = [name for name in FAMILIES if any(kind in name for kind in KINDS)]
CHECKPOINTS = ["gpt2", "llama", "qwen2", "qwen3", "sequence", "token", "distilbert_sequence", "xlm_roberta_sequence"]


def adapted(model, **options):
    """With matrices that matter."""
    add_lora(model, **{"rank": 2, "alpha": 3} | options)
    for name, param in model.named_params().items():
        if name.endswith(".B"):
            param += 0.3 * normal(*param.shape)
    return model


def pretrained(name):
    return fastseq.from_pretrained(FIXTURES / "pretrained" / name)


@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_adding_changes_nothing_and_merging_keeps_what_was_learned(name, compiled):
    family = FAMILIES[name]
    model, batch = family.model(), family.batch()
    names, before = list(model.named_params()), catalog.forward(model, batch)
    add_lora(model)
    assert_close(catalog.forward(model, batch), before)
    trained = [name for name, grad in model.named_grads().items() if not is_frozen(grad)]
    assert trained and all(name.endswith((".A", ".B")) or name.startswith(model.head_layers) for name in trained)

    optimizer = fastseq.AdamW(0.01)
    for _ in range(5):
        catalog.both_passes(model, batch)
        optimizer.update(*model.trainable())
    learned = catalog.forward(model, batch)
    merge_lora(model)
    assert learned < before and list(model.named_params()) == names and not any(map(is_frozen, model.grads))
    assert_close(catalog.forward(model, batch), learned)


@pytest.mark.parametrize("name", ["transformer", "gpt", "qwen3", "bert_sequence"])
def test_gradients_hold_with_dropout(name):
    family = FAMILIES[name]
    batch = family.batch()
    fastseq.check_gradients(adapted(family.model(dtype=np.float64), dropout=0.2), *batch.inputs, **batch.options)


@pytest.mark.parametrize("name", ["gpt", "qwen3"])
def test_it_decodes_from_the_cache(name, compiled):
    model = adapted(FAMILIES[name].model())
    assert model.start_decoding(catalog.XS).cache is not None
    fastseq.check_decoding(model, catalog.XS)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "xlm_roberta_sequence"])
def test_an_adapter_of_pefts_gives_its_recorded_scores(name, monkeypatch, compiled):
    folder = FIXTURES / "adapters" / name
    expected = np.load(folder / "scores.npy")
    model = pretrained(name)
    load_adapter(model, folder)
    assert_close(model.predict(IDS), expected)
    monkeypatch.chdir(ROOT)  # from where it names its base
    assert_close(fastseq.from_pretrained(folder).predict(IDS), expected)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("options", [{}, {"rank": 3, "dropout": 0.1}])
def test_ours_opens_here_and_in_peft(name, options, tmp_path, compiled):
    model = adapted(pretrained(name), **options)
    if getattr(model, "head", None):
        model.head_layer.unfreeze()
        for param in model.output_layer.params + model.head_layer.params:
            param += 0.3 * normal(*param.shape)
    save_adapter(model, tmp_path)
    expected = model.predict(IDS)
    again = pretrained(name)
    load_adapter(again, tmp_path)
    assert_same_bits(again.params, model.params)
    assert_close(fastseq.from_pretrained(tmp_path).predict(IDS), expected)

    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    task = {"sequence": "SequenceClassification", "token": "TokenClassification"}.get(getattr(model, "head", ""))
    theirs = getattr(peft, f"AutoPeftModelFor{task or 'CausalLM'}").from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(theirs(torch.tensor(IDS)).logits.detach().numpy(), expected)


def test_a_model_that_transformers_lacks_keeps_its_own_names(tmp_path):
    family = FAMILIES["transformer"]
    model, other = adapted(family.model(), targets=["cross_attention.qkv", "down"]), family.model()
    save_adapter(model, tmp_path)
    load_adapter(other, tmp_path)
    assert_same_bits(other.params, model.params)


def test_targets_choose_some_of_a_fused_weights_columns():
    model = adapted(pretrained("qwen3"), targets=["q_proj", "v_proj"])
    attention = model.stack.blocks[0].attention
    queries, values = attention.qkv.columns
    assert (queries.start, values.start - queries.stop) == (0, len(values))
    assert type(attention.out_proj) is fastseq.Affine


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 5}, "shape"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(change, cause, tmp_path):
    path = shutil.copytree(FIXTURES / "adapters" / "qwen3", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    model = pretrained("qwen3")
    with pytest.raises(ValueError, match=cause):
        load_adapter(model, path.parent)
    assert_same_bits(model.trainable().params, pretrained("qwen3").params)


def test_mistakes_are_named(tmp_path):
    model = pretrained("qwen3")
    mistakes = {
        "no LoRA layer to merge": lambda: merge_lora(model),
        "no LoRA layer to save": lambda: save_adapter(model, tmp_path),
        "this model does not have": lambda: load_adapter(model, FIXTURES / "adapters" / "gpt2"),
        "their names end in .*q_proj": lambda: add_lora(model, targets=["query"]),
        "no linear layer to adapt": lambda: add_lora(fastseq.Encoder(5, 2, 2)),
        "LoRA layers already": lambda: add_lora(adapted(copy.deepcopy(model))),
        "after merge_lora": lambda: adapted(copy.deepcopy(model)).save_pretrained(tmp_path),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            mistake()


def stacks_of(model):
    return [layer for layer in model.named_layers().values() if hasattr(layer, "recompute")]


@pytest.mark.parametrize("name", [name for name in WITH_BLOCKS if name != "xl"])
@pytest.mark.parametrize("change", [lambda model: model, lambda model: adapted(model, dropout=0.2)])
def test_recomputing_gives_the_same_gradients_and_leaves_the_same_random_stream(name, change, compiled):
    family = FAMILIES[name]
    model = change(family.model())
    expected, next_draw = catalog.both_passes(model, family.batch()), np.random.random()
    for stack in stacks_of(model):
        stack.recompute = True
    assert_same_bits(catalog.both_passes(model, family.batch()), expected)
    assert np.random.random() == next_draw
    assert all(layer.x is None for layer in stack.named_layers().values() if isinstance(layer, fastseq.Affine))
    with pytest.raises(RuntimeError, match="needs forward"):
        model.backward()


def test_recomputing_repeats_a_layers_own_seed_and_a_pass_without_dropout(compiled):
    results = []
    for recompute in False, True:
        model = FAMILIES["gpt"].model()
        model.stack.blocks.append(fastseq.TimeDropout(0.5, seed=1))
        model.stack.recompute = recompute
        for train_flg in True, False, True:
            np.random.seed(0)
            model.forward(catalog.XS, catalog.TS, train_flg)
            model.backward()
            results.append(model.grads[0].copy())
    assert_same_bits(results[3:], results[:3])


def test_a_block_with_a_state_is_not_recomputed():
    model = FAMILIES["xl"].model()
    model.stack.recompute = True
    with pytest.raises(ValueError, match="carries a state"):
        model.forward(catalog.XS, catalog.TS)


@slow
def test_smollm_trains_as_in_peft_and_adapters_cross_both_ways(tmp_path, data_folder, compiled):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    model = fastseq.from_pretrained(from_hub(SMOLLM))
    add_lora(model)
    save_adapter(model, tmp_path / "start")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "start", is_trainable=True, dtype=torch.float32)
    text = (data_folder / "text" / "tinyshakespeare.txt").read_text()[:20000]
    batches = np.reshape(fastseq.Tokenizer.from_pretrained(SMOLLM).encode(text)[: 20 * 2 * 33], (20, 2, 33))
    optimizer = fastseq.AdamW(1e-3)
    their_optimizer = torch.optim.AdamW([x for x in theirs.parameters() if x.requires_grad], 1e-3)
    gaps = []
    for ids in batches:
        loss = model.forward(ids[:, :-1], ids[:, 1:])
        model.backward()
        optimizer.update(*model.trainable())
        their_optimizer.zero_grad()
        their_loss = theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss
        their_loss.backward()
        their_optimizer.step()
        gaps.append(abs(loss - their_loss.item()))
    print(f"losses differ by up to {max(gaps):.1e}")
    assert max(gaps) < 1e-3

    theirs.save_pretrained(tmp_path / "theirs")
    save_adapter(model, tmp_path / "ours")
    ours_there = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.float32)
    for here, there in (fastseq.from_pretrained(tmp_path / "theirs"), theirs), (model, ours_there):
        expected = there(torch.tensor(batches[0])).logits.detach().numpy()
        print(f"scores differ by {np.abs(here.predict(batches[0]) - expected).max() / np.abs(expected).max():.1e}")
        assert_close(here.predict(batches[0]), expected, 1e-4)


def test_an_adapter_never_opens_over_other_weights_than_its_own(tmp_path):
    pretrained("qwen2").save_pretrained(tmp_path / "base")
    model = adapted(fastseq.from_pretrained(tmp_path / "base"))
    save_adapter(model, tmp_path / "first")
    merge_lora(model)
    with pytest.raises(ValueError, match="no saved base has the LoRA layers that were merged"):
        save_adapter(adapted(model), tmp_path / "second")
    merge_lora(model)
    model.save_pretrained(tmp_path / "merged")
    save_adapter(adapted(model), tmp_path / "second")
    lively(pretrained("qwen2")).save_pretrained(tmp_path / "base")
    for name, cause in ("first", "other weights"), ("second", "names no base"):
        with pytest.raises(ValueError, match=cause):
            fastseq.from_pretrained(tmp_path / name)
    with pytest.raises(FileExistsError, match="would be lost"):
        fastseq.fit(
            model, fastseq.SGD(), [(IDS, IDS)], fastseq.TrainingPlan(max_steps=1), out=tmp_path / "first", save=print
        )
    model.unfreeze("table")
    with pytest.raises(ValueError, match="tied to the output"):
        save_adapter(model, tmp_path / "third")


def test_a_block_that_does_not_repeat_itself_is_not_recomputed_in_silence():
    class Drifting(fastseq.Tanh):
        def forward(self, x):
            self.shift = getattr(self, "shift", 0) + 1
            return super().forward(x + self.shift)

    model = FAMILIES["gpt"].model()
    model.stack.blocks.insert(1, Drifting())
    model.stack.recompute = True
    model.forward(catalog.XS, catalog.TS)
    with pytest.raises(RuntimeError, match="another result"):
        model.backward()
