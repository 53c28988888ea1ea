"""Public text corpora, downloaded on first use.

Each function returns the paths of plain UTF-8 files. A file is downloaded once from a pinned URL into your cache
folder, and is checked against its SHA-256. Downloading needs the ``data`` extra, and has been tested only against a
local server. If the environment variable ``FASTSEQ_DATA`` names a folder, the files are read from there instead.
"""

import gzip
import io
import os
from pathlib import Path
from typing import Any

from fastseq import checks
from fastseq.extras import require

__all__ = ["multi30k", "ptb", "tiny_shakespeare"]

_HOST = "https://raw.githubusercontent.com"
# The URL pattern of each folder, where {} is the file name, and the SHA-256 of each file after unpacking.
_URLS = {
    "multi30k": "multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/{}.gz",
    "ptb": "tomsercu/lstm/3b312e3601f5af0d9eb46e99e65e1ddd587a8a05/data/{}",
    "text": "karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
}
_CHECKSUMS = {
    "test_2016_flickr.de": "4be6b5b3236b79c25475c6bb829800a7ce559e9ba7a1f6c2394fe4d40be46d16",
    "test_2016_flickr.en": "399a4382932c1aadd3ceb9bef1008d388a64c76d4ae4e9d4728c6f4301cac182",
    "train.de": "2c2b73fd2b548fbcde3a875e0a78d6ee94d498bfdee6bd3eae3945779e9ddf72",
    "train.en": "460a15fbd157e34a7a9957ee388c1ca247fe47af3ef25fb50442af6c274e0fc6",
    "val.de": "660e09eb7e1da2f856ea13ee5ad3cf6d36b3d5b0b733c857e94c5747a3dfc660",
    "val.en": "1f2a23d992769b5b3d209b0a10dd0b77c08cceb1f20dfb97ed0aafa49d107227",
    "ptb.test.txt": "dd65dff31e70846b2a6030a87482edcd5d199130cdcfa1f3dccbb033728deee0",
    "ptb.train.txt": "fcea919f6cf83f35d4d00c6cbf08040d13d4155226340912e2fef9c9c4102cbf",
    "ptb.valid.txt": "c9fe6985fe0d4ccb578183407d7668fc6066c20700cb4cf87d8ff1cc34df1bf2",
    "tinyshakespeare.txt": "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
}
_SPLITS = "train", "valid", "test"


def _download(url: str, destination: str, _: Any) -> None:
    body = io.BytesIO()
    require("pooch").HTTPDownloader()(url, body, None)
    Path(destination).write_bytes(gzip.decompress(body.getvalue()) if url.endswith(".gz") else body.getvalue())


def _path(folder: str, name: str) -> Path:
    if local := os.environ.get("FASTSEQ_DATA"):
        if not (path := Path(local, folder, name)).is_file():
            raise FileNotFoundError(f"FASTSEQ_DATA is set, but {path} is not there; unset it to download the file")
        return path
    pooch, url = require("pooch"), f"{_HOST}/{_URLS[folder].format(name)}"
    try:
        return Path(
            pooch.retrieve(url, _CHECKSUMS[name], name, pooch.os_cache("fastseq") / folder, downloader=_download)
        )
    except (OSError, ValueError, EOFError) as error:
        raise OSError(
            f"cannot download {url} ({error}); you can put a copy at {folder}/{name} under FASTSEQ_DATA"
        ) from error


def multi30k(split: str = "train") -> tuple[Path, Path]:
    """Return the paths of the English and German files of Multi30k, a corpus of translated image captions.

    The corpus is by Elliott, Frank, Sima'an and Specia, with captions from Flickr30K. It is for non-commercial
    research. Under ``FASTSEQ_DATA``, the files are ``multi30k/{train,val,test_2016_flickr}.{en,de}``.

    Parameters
    ----------
    split : {"train", "valid", "test"}, default "train"
        "train" has 29,000 pairs, and "test" is the test set of 2016.

    Returns
    -------
    english, german : pathlib.Path
        Two files for `read_parallel`.
    """
    stem = {"train": "train", "valid": "val", "test": "test_2016_flickr"}[checks.choice("split", split, _SPLITS)]
    return _path("multi30k", f"{stem}.en"), _path("multi30k", f"{stem}.de")


def ptb(split: str = "train") -> Path:
    """Return the path of one split of the Penn Treebank, the language modelling corpus that the book uses.

    The corpus is by Marcus, Santorini and Marcinkiewicz, and this version was prepared by Mikolov. It is for research
    use. Under ``FASTSEQ_DATA``, the files are ``ptb/ptb.{train,valid,test}.txt``.

    Parameters
    ----------
    split : {"train", "valid", "test"}, default "train"

    Returns
    -------
    pathlib.Path
    """
    return _path("ptb", f"ptb.{checks.choice('split', split, _SPLITS)}.txt")


def tiny_shakespeare() -> Path:
    """Return the path of Tiny Shakespeare, a single file of text from the plays.

    The text was collected by Karpathy, and is in the public domain. Under ``FASTSEQ_DATA``, the file is
    ``text/tinyshakespeare.txt``.

    Returns
    -------
    pathlib.Path
    """
    return _path("text", "tinyshakespeare.txt")
