"""Builds a checkpoint's tokenizer from its files, as `transformers` 5 does.

The class that the config names overrides `tokenizer.json`: it sets the casing, the pre-tokenizer and the template.
"""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any, NamedTuple

from fastseq.data.lines import decoded, stream_lines
from fastseq.extras import require
from fastseq.files import LARGEST_SETTINGS, LARGEST_VOCABULARY_FILE, read_at_most
from fastseq.io import hub
from fastseq.io.layout import CHAT_TEMPLATE, NAMED_TEMPLATES, PROCESSOR_TEMPLATE, SPELLINGS, TOKENIZER, TOKENIZER_CONFIG
from fastseq.io.parsing import check_keys, read_json, read_vocabulary

TRAINED = "fastseq_trained"  # this config key stays with a vocabulary that fastseq trained, wherever it is saved
SPECIAL_TOKEN_KEYS = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
OTHER_KEYS = f"""model_max_length model_input_names truncation_side padding_side split_special_tokens spellings
    clean_up_tokenization_spaces additional_special_tokens extra_special_tokens {TRAINED}"""  # saved unchanged
WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
Config = dict[str, Any]


def _kind_of(part: Any) -> str:
    return type(part).__name__


def _special_token(inner: Any, config: Config, key: str) -> tuple[str, int]:
    """Returns a special token's text and id, the form that the templates of `tokenizers` take."""
    if not config.get(key):
        raise ValueError(f"its vocabulary lacks the {key}")
    return config[key], inner.token_to_id(config[key])


def _as_bert(lib: Any, inner: Any, config: Config) -> None:
    if _kind_of(inner.model) == "WordPiece" and config["cls_token"]:
        inner.normalizer = lib.normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        sep = _special_token(inner, config, "sep_token")
        inner.post_processor = lib.processors.BertProcessing(sep, _special_token(inner, config, "cls_token"))


def _as_mpnet(lib: Any, inner: Any, config: Config) -> None:
    if _kind_of(inner.model) == "WordPiece":
        _as_bert(lib, inner, config)
        special_tokens = _special_token(inner, config, "sep_token"), _special_token(inner, config, "cls_token")
        inner.post_processor = lib.processors.RobertaProcessing(*special_tokens, add_prefix_space=False)


def _as_gpt2(lib: Any, inner: Any, config: Config) -> None:
    if _kind_of(inner.decoder) == "ByteLevel":
        inner.normalizer = None
        inner.pre_tokenizer = lib.pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))


def _as_roberta(lib: Any, inner: Any, config: Config) -> None:
    if _kind_of(inner.decoder) == "ByteLevel":
        _as_gpt2(lib, inner, config)
        special_tokens = _special_token(inner, config, "sep_token"), _special_token(inner, config, "cls_token")
        spacing = config.get("trim_offsets", True), bool(config.get("add_prefix_space"))
        inner.post_processor = lib.processors.RobertaProcessing(*special_tokens, *spacing)


def _as_xlm_roberta(lib: Any, inner: Any, config: Config) -> None:
    if _kind_of(inner.model) == "Unigram":
        pre_tokenizers = lib.pre_tokenizers
        spaces = pre_tokenizers.Metaspace(prepend_scheme="always" if config.get("add_prefix_space", True) else "never")
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
        special_tokens = _special_token(inner, config, "eos_token"), _special_token(inner, config, "bos_token")
        inner.post_processor = lib.processors.RobertaProcessing(*special_tokens, trim_offsets=False)


def _as_t5(lib: Any, inner: Any, config: Config) -> None:
    if _kind_of(inner.model) == "Unigram":
        pre_tokenizers = lib.pre_tokenizers
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])


def _as_llama(lib: Any, inner: Any, config: Config) -> None:
    if getattr(inner.model, "byte_fallback", False) and inner.token_to_id("▁") is not None:
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        inner.normalizer = None
        inner.pre_tokenizer = lib.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _as_gemma(lib: Any, inner: Any, config: Config) -> None:
    if getattr(inner.model, "byte_fallback", False) and _kind_of(inner.model) == "BPE":
        inner.normalizer = lib.normalizers.Replace(" ", "▁")
        inner.pre_tokenizer = lib.pre_tokenizers.Split(" ", "merged_with_previous")


def _as_qwen2(lib: Any, inner: Any, config: Config) -> None:
    if inner.pre_tokenizer is None:  # it came from the legacy files
        pieces = lib.pre_tokenizers.Split(lib.Regex(QWEN_PIECES), "isolated")
        as_bytes = lib.pre_tokenizers.ByteLevel(False, use_regex=False)
        inner.pre_tokenizer = lib.pre_tokenizers.Sequence([pieces, as_bytes])
        inner.normalizer = lib.normalizers.NFC()


def _as_whisper(lib: Any, inner: Any, config: Config) -> None:
    if inner.pre_tokenizer is None:  # it came from the legacy files
        _as_gpt2(lib, inner, config)
        tokens = [(x, inner.token_to_id(x)) for x in ("<|startoftranscript|>", "<|notimestamps|>", _END)]
        single = f"{tokens[0][0]} {tokens[1][0]} $A {_END}"
        inner.post_processor = lib.processors.TemplateProcessing(single, single.replace("$A", "$A $B:1"), tokens)


class TokenizerClass(NamedTuple):
    special_tokens: dict[str, str]  # defaults, which the config need not name
    adjust: Callable[[Any, Any, Config], None] | None = None
    old_files: str = ""  # the legacy vocabulary file that can replace tokenizer.json
    wraps_text: bool = False  # whether it adds its own special tokens, whatever add_bos_token says


_BRACKETED = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_ANGLED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_OF_ROBERTA = _ANGLED | {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
_END = "<|endoftext|>"
# Each key is a class name in lower case, which is also the model type that uses the class by default.
CLASSES = {
    "bert": TokenizerClass(_BRACKETED, _as_bert, "vocab.txt", True),
    "distilbert": TokenizerClass(_BRACKETED, _as_bert, "vocab.txt", True),
    "gpt2": TokenizerClass(dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END), _as_gpt2, "merges.txt"),
    "roberta": TokenizerClass(_OF_ROBERTA, _as_roberta, "merges.txt", True),
    "bart": TokenizerClass(_OF_ROBERTA, _as_roberta, "merges.txt", True),
    "mpnet": TokenizerClass(_OF_ROBERTA | {"unk_token": "[UNK]"}, _as_mpnet, "vocab.txt", True),
    "xlmroberta": TokenizerClass(_OF_ROBERTA, _as_xlm_roberta, "", True),
    "t5": TokenizerClass({"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}, _as_t5, "", True),
    "llama": TokenizerClass(_ANGLED, _as_llama),
    "gemma": TokenizerClass({f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad", "mask")}, _as_gemma),
    "qwen2": TokenizerClass(dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END), _as_qwen2, "merges.txt"),
    "whisper": TokenizerClass(dict.fromkeys(SPECIAL_TOKEN_KEYS[:3], _END), _as_whisper, "merges.txt", True),
}
CLASS_OF_TYPE = {"llama": "", "qwen3": "qwen2", "gemma3_text": "gemma"}  # the exceptions


def _class_name(files: hub.ModelFiles, config: Config, model_config: Config) -> str:
    if model_config.get("model_type") == "modernbert":  # its Japanese variants name Llama's class, which does not fit
        return ""
    if declared := config.get("tokenizer_class") or model_config.get("tokenizer_class"):
        return str(declared).removesuffix("Fast").removesuffix("Tokenizer").lower()
    if model_type := model_config.get("model_type"):
        return CLASS_OF_TYPE.get(str(model_type), str(model_type).replace("-", ""))
    if files.find(TOKENIZER) is not None:
        return ""
    return "bert" if files.find("vocab.txt") else "gpt2"


def _from_old_files(lib: Any, files: hub.ModelFiles, kind: TokenizerClass, config: Config) -> Any:
    if not kind.old_files and "tokenizer_class" in config and not files.unreachable:
        raise ValueError(f"{files.name} has no {TOKENIZER}, which fastseq needs for a {config['tokenizer_class']}")
    if not kind.old_files or (path := files.find(kind.old_files)) is None:
        raise files.lacks(" or ".join(filter(None, [TOKENIZER, kind.old_files])))
    pieces = stream_lines([read_at_most(path, LARGEST_VOCABULARY_FILE)], "utf-8", str(path))
    lines = [line.rstrip() for piece in pieces for line in piece]
    while lines and not lines[-1]:
        lines.pop()
    ids = read_json(files.get("vocab.json")) if path.name == "merges.txt" else {x: i for i, x in enumerate(lines)}
    try:
        if path.name == "merges.txt":
            merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
            inner = lib.Tokenizer(lib.models.BPE(ids, merges))
            inner.decoder = lib.decoders.ByteLevel()
            return inner
        inner = lib.Tokenizer(lib.models.WordPiece(ids, unk_token=_text_of(config["unk_token"])))
    except Exception as error:  # `tokenizers` raises plain Exception
        raise ValueError(f"{path} cannot be loaded as a vocabulary: {error}") from None
    inner.normalizer = lib.normalizers.BertNormalizer()
    inner.pre_tokenizer = lib.pre_tokenizers.BertPreTokenizer()
    inner.decoder = lib.decoders.WordPiece()
    return inner


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _added(lib: Any, token: Any, **flags: bool) -> Any:
    given = {flag: token[flag] for flag in TOKEN_FLAGS if flag in token} if isinstance(token, dict) else {}
    return lib.AddedToken(_text_of(token), **given | flags)


def _add_tokens(lib: Any, inner: Any, config: Config, old_added: Mapping[str, Any]) -> None:
    """Adds the tokens that the config lists. Then registers its special tokens, and drops any that have no id."""
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    present = {token.content for token in inner.get_added_tokens_decoder().values()}
    tokens = [token for _, token in listed] + sorted(old_added, key=old_added.__getitem__)
    inner.add_tokens([_added(lib, token) for token in tokens if _text_of(token) not in present])

    extra = config.get("extra_special_tokens") or []  # a list, or else a dict of tokens that a chat template may name
    named = {key: x for key, x in config.items() if key.endswith("_token") and isinstance(x, str | dict)}
    named |= extra if isinstance(extra, dict) else {}
    others = config.get("additional_special_tokens") or ([] if isinstance(extra, dict) else extra)
    special_tokens = [*named.values(), *others]
    special = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
    known = [token for token in special_tokens if token and inner.token_to_id(_text_of(token)) is not None]
    inner.add_special_tokens([_added(lib, token, special=True) for token in known if _text_of(token) not in special])
    named = {key: _text_of(token) for key, token in named.items() if token in known}
    config |= {key: named.pop(key, None) for key in SPECIAL_TOKEN_KEYS} | {"extra_special_tokens": named}
    config["additional_special_tokens"] = [_text_of(token) for token in others if token in known]


def _apply_add_bos_eos(lib: Any, inner: Any, config: Config) -> None:
    """Applies `add_bos_token` and `add_eos_token` where the template disagrees with them."""
    start, end = (inner.token_to_id(config[key] or "") for key in ("bos_token", "eos_token"))
    around = inner.encode("").ids
    has_start = around[:1] == [start]
    has = [has_start, around[has_start:] == [end]]
    wanted = [bool(config.get(key, now)) for key, now in zip(("add_bos_token", "add_eos_token"), has, strict=True)]
    if wanted != has:
        special_tokens = [_special_token(inner, config, key) for key in compress(SPECIAL_TOKEN_KEYS, wanted)]
        pieces = ["start"] * wanted[0] + ["$A"] + ["end"] * wanted[1]
        names = [piece for piece in pieces if piece != "$A"]
        inner.post_processor = lib.processors.TemplateProcessing(
            single=pieces,
            pair=pieces + [f"{piece.replace('$A', '$B')}:1" for piece in pieces],
            special_tokens=[
                {"id": x, "ids": [i], "tokens": [text]} for x, (text, i) in zip(names, special_tokens, strict=True)
            ],
        )


def chat_templates(files: hub.ModelFiles, config: Config) -> Config:
    """Returns any "chat_template", and the other "named_templates". That for "tool_use" serves a chat with tools."""
    of_processor = files.json(PROCESSOR_TEMPLATE) if "processor_class" in config else {}
    given = (config | of_processor).get("chat_template")  # one template, or a list of named ones
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = {entry.get("name"): entry.get("template") for entry in entries if isinstance(entry, dict)}
    if default := files.find(CHAT_TEMPLATE):
        files.find(NAMED_TEMPLATES.replace("*", "tool_use"))  # which fetches it from the hub
        for path in default, *default.parent.glob(NAMED_TEMPLATES):
            text = "".join(decoded([read_at_most(path, LARGEST_SETTINGS)], "utf-8", str(path)))
            named["default" if path == default else path.stem] = text
    return {"chat_template": named.pop("default", None), "named_templates": named}


def read_parts(files: hub.ModelFiles, model_config: Config) -> tuple[Any, Config]:
    """Returns a tokenizer of the `tokenizers` package, and a config with its special tokens and chat templates."""
    lib = require("tokenizers")
    config = files.json(TOKENIZER_CONFIG)
    check_keys(config, f"the tokenizer of {files.name}", {"auto_map": [{}], "fix_mistral_regex": [False]})
    is_old = "added_tokens_decoder" not in config
    config |= files.json("special_tokens_map.json") if is_old else {}
    class_name = _class_name(files, config, model_config)
    kind = CLASSES.get(class_name, TokenizerClass({}))
    config = kind.special_tokens | config
    config |= chat_templates(files, config)
    config["spellings"] = class_name == "whisper" and files.json(SPELLINGS)
    config.setdefault("padding_side", "left" if class_name == "xlnet" else None)
    if class_name == "bert" and model_config.get("model_type") != "distilbert":
        config.setdefault("model_input_names", WITH_TYPES)
    config.setdefault("model_max_length", config.get("max_len"))  # max_len is the legacy name

    if (path := files.find(TOKENIZER)) is None:
        inner = _from_old_files(lib, files, kind, config)
    else:
        inner = read_vocabulary(path)
    old_added = files.json("added_tokens.json") if is_old and path is None else {}
    inner.no_padding()
    try:
        _add_tokens(lib, inner, config, old_added)
        if kind.adjust is not None:
            kind.adjust(lib, inner, config)
        if not kind.wraps_text:
            _apply_add_bos_eos(lib, inner, config)
    except Exception as error:  # `tokenizers` raises plain Exception
        raise ValueError(f"the tokenizer of {files.name} is damaged: {error}") from None
    kept = *SPECIAL_TOKEN_KEYS, *OTHER_KEYS.split(), "chat_template", "named_templates"
    return inner, {key: config[key] for key in kept if config.get(key)}
