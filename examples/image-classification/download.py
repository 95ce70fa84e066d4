"""Fetches ResNet-18 (47 MB) from the Hugging Face Hub, and exports it into a model repository."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from resnet import ResNet18
from safetensors.torch import load_file

MODELS = Path(__file__).resolve().parent / "models"
WEIGHTS = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # its config.json names ImageNet's classes


def export(path):
    model = ResNet18().eval()
    model.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
    pixels = torch.zeros(2, 3, 224, 224)
    program = torch.export.export(model, (pixels,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, path)


def write_labels(path):
    names = json.loads(Path(hf_hub_download(CLASS_NAMES, "config.json")).read_bytes())["id2label"]
    firsts = [names[str(index)].split(",")[0] for index in range(len(names))]
    path.write_text("\n".join(firsts) + "\n", encoding="utf-8")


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
    for write, name in ((export, "resnet/1/model.pt2"), (write_labels, "labels/1/labels.txt")):
        target = repository / name
        target.parent.mkdir(exist_ok=True)
        write(target)
        print(f"wrote {target}")


if __name__ == "__main__":
    main()
