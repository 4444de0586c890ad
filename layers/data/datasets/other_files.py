"""Names the kinds of file that people give as data, and that no reader takes."""

from __future__ import annotations

from pathlib import Path

WHAT_IS_READ = (
    "FedCaffe reads a .npz file with x_train, y_train, x_test and y_test, folders of images, the "
    "data sets that it knows by name, a table whose label column the data layer's table.label "
    "names (and table.text any column of texts), and whatever a function of yours gives "
    "(dataset: module:callable)"
)
_KINDS = {
    "a table (CSV)": ".csv .tsv .csv.gz",
    "a MATLAB file": ".mat",
    "a Parquet table": ".parquet .pq",
    "an Arrow table": ".arrow .feather",
    "a spreadsheet": ".xls .xlsx .ods",
    "an HDF5 file": ".h5 .hdf5",
    "an LMDB database": ".mdb",
    "a single NumPy array": ".npy",
    "a PyTorch or pickle file": ".pt .pth .pkl .pickle .p .pkl.gz",
    "a JSON file": ".json .jsonl",
    "a TFRecord file": ".tfrecord .tfrecords",
    "a single image": ".png .jpg .jpeg",
    "one file of a data set, so give its folder": "-ubyte -ubyte.gz .bin",
    "an archive, so unpack it first": ".tar .tar.gz .tgz .tar.bz2 .tar.xz .zip .7z .rar .gz",
}


def kind_of(path: Path) -> str | None:
    name = path.name.lower()
    return next((kind for kind, ends in _KINDS.items() if name.endswith(tuple(ends.split()))), None)
