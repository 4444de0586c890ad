"""The data sets known by name: their readers, usual folders, publishers and checksums."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Callable

from layers.data.datasets import cifar, folders, gtsrb, idx, leaf, loan, speeches, svhn, tables
from layers.data.datasets.arrays import Dataset, Found
from layers.data.datasets.table_settings import TableSettings
from layers.loading.settings import InputError


@dataclass(frozen=True)
class Known:
    find: Callable[[Path], Found | None]
    folders: tuple[str, ...]
    addresses: tuple[str, ...]
    downloads: dict[str, str]
    """File name to MD5."""
    by_hand: str = ""
    """What to put in its folder, if it cannot be downloaded."""
    cache_name: str = ""
    """For sets that come in one archive."""
    unpacks_apart: bool = False
    """Whether each archive needs a folder of its own."""
    is_text: bool = False

    def instructions(self, folder: Path) -> str:
        if self.by_hand:
            return f"Put {self.by_hand} in {folder}"
        return f"Put {', '.join(self.downloads)} from {self.addresses[0]} in {folder}"


def _idx_downloads(*checksums: str) -> dict[str, str]:
    return {f"{name}.gz": checksum for name, checksum in zip(idx.FILES, checksums)}


def _emnist(split: str) -> Known:
    return Known(
        partial(idx.find_emnist, split),
        ("emnist", "gzip", "raw"),
        ("https://biometrics.nist.gov/cs_links/EMNIST/",),
        {"gzip.zip": "58c8d27c78d21e728a6bc7b3cc06412e"},
        cache_name="emnist",
    )


def _find_intents(folder: Path) -> Found | None:
    is_there = all((folder / name).is_file() for name in ("train.csv", "test.csv"))
    return tables.find(folder, TableSettings(text="text", label="category")) if is_there else None


_EMNIST_SPLITS = ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")

KNOWN = {
    "mnist": Known(
        idx.find,
        ("mnist", "raw"),
        # The authors' own page is often down, so PyTorch's mirror of the same files comes first.
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "http://yann.lecun.com/exdb/mnist/"),
        _idx_downloads(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion_mnist": Known(
        idx.find,
        ("fashionmnist", "fashion-mnist", "fashion_mnist", "fashion", "raw"),
        ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
        _idx_downloads(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": Known(
        partial(cifar.find, 10),
        ("cifar-10-batches-bin", "cifar-10-batches-py", "cifar-10-binary", "cifar-10-python")
        + ("cifar10", "cifar-10"),
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
    "cifar100": Known(
        partial(cifar.find, 100),
        ("cifar-100-binary", "cifar-100-python", "cifar100", "cifar-100"),
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
    "tiny_imagenet": Known(
        folders.find_split,
        ("tiny-imagenet-200", "tiny_imagenet", "tiny-imagenet"),
        ("http://cs231n.stanford.edu/",),
        {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"},
    ),
    **{f"emnist_{split}": _emnist(split) for split in _EMNIST_SPLITS},
    "femnist": Known(
        leaf.find,
        ("leaf", "femnist", "data"),
        (),
        {},
        by_hand="the train/ and test/ folders that LEAF's preprocess.sh makes",
    ),
    "svhn": Known(
        svhn.find,
        ("svhn",),
        ("http://ufldl.stanford.edu/housenumbers/",),
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
    ),
    "gtsrb": Known(
        gtsrb.find,
        ("gtsrb", "gtsrb-german-traffic-sign"),
        ("https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/",),
        {
            "GTSRB_Final_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
            "GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
            "GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
        },
        unpacks_apart=True,
    ),
    "loan": Known(
        loan.find,
        ("data", "loan", "lending-club-loan-data"),
        (),
        {},
        by_hand="Lending Club's loan.csv, or the DBA code's loan_<state>.csv files,",
    ),
    "banking77": Known(
        _find_intents,
        ("banking77", "banking_data"),
        (
            "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/",
        ),
        {
            "train.csv": "cec64185f4197906aabce0781ef9a19b",
            "test.csv": "8dcd9dc31b686c75ec1f24bf23c140cb",
        },
        is_text=True,
    ),
    "shakespeare": Known(
        speeches.find,
        ("shakespeare", "tinyshakespeare"),
        ("https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/",),
        {speeches.FILE: "6fb458f1232090904fb40fe944165e91"},
        is_text=True,
    ),
}

# The start of the SHA-256 of each split's labels, a byte each: the same however a set is packed.
_LABELS = {
    "mnist": ("1feba77c54802fa5", "ddeff807876a9661", "b32a0d75cac32913", "949a3782a9c308bf"),
    "fashion_mnist": ("657fbd221bfc9f41", "3d0e6c6ea990b53b"),
}


def refuse_another_set(name: str, dataset: Dataset, place: Path) -> None:
    """MNIST and Fashion-MNIST have files of the same names and shapes."""
    name = name.replace("mnist_sample", "mnist")
    for split in ("train", "test") if name in KNOWN else ():
        checksum = hashlib.sha256(dataset.split(split)[1].astype("u1").data).hexdigest()
        for other, known in _LABELS.items():
            if other != name and checksum.startswith(known):
                raise InputError(
                    f"{place}: by its checksum, its {split} split is {other}, not {name}; set "
                    f"dataset: {other}, or give the folder that has {name}"
                )
