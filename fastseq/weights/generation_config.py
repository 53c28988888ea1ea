"""Between a checkpoint's `generation_config.json` and the options of `sample`."""

from collections.abc import Mapping
from typing import Any

from fastseq import checks

FILE = "generation_config.json"
ID_LISTS = {"eos_token_id": "end_id", "suppress_tokens": "skip_ids"}
WHEN_SAMPLING = "temperature", "top_k", "top_p"


def sampling_options(config: Mapping[str, Any], vocab_size: int, name: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, option in ID_LISTS.items():
        if (value := config.get(key)) is not None:
            ids = [checks.whole_number(f"{key} of {name}", x) for x in (value if isinstance(value, list) else [value])]
            options[option] = [i for i in ids if 0 <= i < vocab_size]  # a default of transformers may lie outside
    for key in "repetition_penalty", *(WHEN_SAMPLING if config.get("do_sample") else ()):
        if value := config.get(key):  # a top_k of 0 keeps every id
            check = checks.whole_number if key == "top_k" else checks.number
            options[key] = check(f"{key} of {name}", value, 0)
    return options


def config_for(options: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, option in ID_LISTS.items():
        if options.get(option) is not None:
            config[key] = checks.integers(option, options[option]).ravel().tolist()
    if len(ends := config.get("eos_token_id", ())) < 2:
        config["eos_token_id"] = ends[0] if ends else None
    drawing = {key: options[key] for key in WHEN_SAMPLING if options.get(key) is not None}
    if drawing and drawing.get("temperature") != 0:  # which is greedy, as transformers is by default
        config |= {"do_sample": True, **drawing}
    if "repetition_penalty" in options:
        config["repetition_penalty"] = options["repetition_penalty"]
    return config
