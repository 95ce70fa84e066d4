"""Fetches MiniLM and its tokenizer (90 MB) from the Hugging Face Hub into a model repository."""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

MODELS = Path(__file__).resolve().parent / "models"
SOURCE = "Xenova/all-MiniLM-L6-v2"
FILES = {"onnx/model.onnx": "minilm/1/model.onnx", "tokenizer.json": "tokenizer/1/tokenizer.json"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "repository",
        type=Path,
        nargs="?",
        default=MODELS,
        help="where to build the repository (default: this example's models folder)",
    )
    repository = parser.parse_args().repository.resolve()
    if repository != MODELS:
        shutil.copytree(MODELS, repository, dirs_exist_ok=True)
    for remote, local in FILES.items():
        target = repository / local
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(hf_hub_download(SOURCE, remote), target)
        print(f"wrote {target}")


if __name__ == "__main__":
    main()
