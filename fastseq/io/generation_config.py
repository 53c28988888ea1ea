"""Converts between a checkpoint's `generation_config.json` and the options of `sample` and of the searches."""

from collections.abc import Mapping
from typing import Any

from fastseq import checks
from fastseq.io.parsing import check_keys

ID_LISTS = {"eos_token_id": "end_id", "suppress_tokens": "skip_ids"}
WHEN_SAMPLING = "temperature", "top_k", "top_p", "min_p"
ALWAYS = "repetition_penalty", "no_repeat_ngram_size"
NUMBERS = *ALWAYS, *WHEN_SAMPLING
READ = *ID_LISTS, *NUMBERS, "do_sample"
FORCED = "forced_bos_token_id", "forced_eos_token_id"
# `Translator` honours these, as `search_options` says.
FOR_SEARCH = "num_beams", "length_penalty", "early_stopping", "min_length", "min_new_tokens", "max_length", *FORCED
ENDINGS = {False: "transformers", True: "early", "never": "exact"}  # by early_stopping
# These keys change the text that `sample` would generate, except at the values listed.
UNSUPPORTED: dict[str, tuple[object, ...]] = dict.fromkeys(
    ["bad_words_ids", "begin_suppress_tokens", "sequence_bias"], ([],)
)
UNSUPPORTED |= dict.fromkeys([*FORCED, "forced_decoder_ids", "stop_strings"], ())
UNSUPPORTED |= dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers", "top_h"], ())
UNSUPPORTED |= dict.fromkeys(["min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], (0,))
UNSUPPORTED |= dict.fromkeys(["encoder_no_repeat_ngram_size", "penalty_alpha"], (0,))
UNSUPPORTED |= dict.fromkeys(["token_healing", "diversity_penalty", "force_words_ids", "constraints"], (0,))
UNSUPPORTED |= dict.fromkeys(["num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"], (1,))
OLD_MAX_LENGTH = 20  # the default that transformers once wrote into every file
DEFAULT_TOP_K = 50  # the default in transformers, where 0 keeps every id


def _checked(key: str, value: Any, name: str) -> Any:
    if key in ("top_k", "no_repeat_ngram_size"):
        return checks.whole_number(f"{key} of {name}", value, 0)
    return checks.number(f"{key} of {name}", value, 0, 1 if key in ("top_p", "min_p") else 1e6)


def sampling_options(config: Mapping[str, Any], vocab_size: int, name: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, option in ID_LISTS.items():
        if (value := config.get(key)) is not None:
            ids = [checks.whole_number(f"{key} of {name}", x) for x in (value if isinstance(value, list) else [value])]
            options[option] = [i for i in ids if 0 <= i < vocab_size]  # transformers' default may be out of range
    for key in NUMBERS if config.get("do_sample") else ALWAYS:
        if value := config.get(key, DEFAULT_TOP_K if key == "top_k" else None):
            options[key] = _checked(key, value, name)
    if config.get("do_sample") is False:
        options["temperature"] = 0
    return options


def search_options(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns the rules for `beam_search`. A length in the file counts the start id, which an output does not."""

    def number(key: str, lowest: int) -> int:
        return checks.whole_number(f"{key} of {name}", config[key], lowest)

    options: dict[str, Any] = {}
    if "min_new_tokens" in config:
        options["min_length"] = number("min_new_tokens", 0) + 1  # and then EOS
    elif "min_length" in config:
        options["min_length"] = number("min_length", 0)
    for key, option in zip(FORCED, ("first_id", "last_id"), strict=True):
        if key in config:
            options[option] = number(key, 0)
    # By itself max_length would only cut the text short. Beside these rules, it sets the range of a summary.
    if options.get("min_length", 0) > 1 or "last_id" in options:
        if "max_new_tokens" in config:
            options["max_length"] = number("max_new_tokens", 1)
        elif config.get("max_length", OLD_MAX_LENGTH) != OLD_MAX_LENGTH:
            options["max_length"] = number("max_length", 2) - 1
    if "early_stopping" in config:
        check_keys(dict(config), name, {"early_stopping": list(ENDINGS)})
        options["ending"] = ENDINGS[config["early_stopping"]]
    return options


def other_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in config.items() if key not in READ and not key.startswith("_") and x is not None}


def config_for(options: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    for option in options:
        checks.choice("an option of generation", option, [*ID_LISTS.values(), *NUMBERS])
    config: dict[str, Any] = {}
    for key, option in ID_LISTS.items():
        if options.get(option) is not None:
            config[key] = checks.host_ids(option, options[option], vocab_size).ravel().tolist()
    if len(ends := config.get("eos_token_id", ())) < 2:
        config["eos_token_id"] = ends[0] if ends else None
    numbers = {key: _checked(key, options[key], "generation") for key in NUMBERS if options.get(key) is not None}
    if numbers.get("temperature") == 0:
        return config | {key: x for key, x in numbers.items() if key not in WHEN_SAMPLING} | {"do_sample": False}
    return config | ({"do_sample": True, "top_k": 0} if set(numbers) & set(WHEN_SAMPLING) else {}) | numbers
