from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="fedcaffe",
    version=run_path(str(HERE / "fedcaffe/version.py"))["__version__"],
    description="Measure backdoors in federated learning, in simulation, on Caffe's files",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="BSD-2-Clause",
    python_requires=">=3.8",
    packages=[*find_packages(include=["fedcaffe*", "layers*"]), "fedcaffe.prototxt"],
    package_dir={"fedcaffe.prototxt": "prototxt"},
    package_data={
        "fedcaffe": ["py.typed"],
        "fedcaffe.config": ["first_defaults.json"],
        "fedcaffe.nets": ["schema.txt"],
        "fedcaffe.prototxt": ["*/*.prototxt", "*/*.yaml", "*/*.safetensors", "*/*.csv", "*/*.npz"],
        "fedcaffe.runs.report": ["*.html"],
        "layers": ["py.typed"],
        "layers.data.datasets": ["mnist_sample.*"],
    },
    entry_points={"console_scripts": ["fedcaffe = fedcaffe.cli:main"]},
    install_requires=[
        "cloudpickle>=3",
        "filelock>=3.12",
        "h5py>=3.7",
        "Jinja2>=3.1",
        "joblib>=1.3",
        "lmdb>=1.4; python_version >= '3.9'",
        "lmdb>=1.4,<1.6; python_version < '3.9'",  # The wheel of 2.1 for 3.8 does not import.
        "matplotlib>=3.7",
        "numpy>=1.23",
        "pandas>=2",
        "Pillow>=9.2",
        "pooch>=1.8",
        "protobuf>=3.12",
        "prv-accountant>=0.2",
        "psutil>=5.9",
        "pydantic>=2.10",
        "PyYAML>=6",
        "requests>=2.19",
        "safetensors>=0.4",
        "scikit-learn>=1.3",
        "scipy>=1.10",
        "six>=1.15",  # Pycaffe needs it, so Python layers take it for granted.
        "tabulate>=0.9",
        "threadpoolctl>=3.1",
        "tqdm>=4.60",
        # Not on older Pythons, so that installing leaves a Caffe environment alone.
        "torch>=2.9; python_version >= '3.10'",
        "llvmlite>=0.46; python_version >= '3.10'",
    ],
    extras_require={
        "parquet": ["pyarrow>=12"],
        "ray": ["ray[client]>=2.10"],
        "tensorboard": ["tensorboard>=2.14"],
        "test": ["hypothesis", "pytest", "pytest-xdist"],
        "text": ["peft>=0.18", "transformers>=5.3"],
    },
)
