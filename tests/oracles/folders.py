"""Model folders whose weights are made from a seed with NumPy alone, so that none are committed."""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

RECORDS = Path(__file__).parent / "records"


def describe(folder):
    """What `build` needs: each JSON file's content, and the shapes in each file of weights."""
    files, shapes = {}, {}
    for path in sorted(folder.rglob("*.json")):
        files[path.relative_to(folder).as_posix()] = json.loads(path.read_text("utf-8"))
    for path in sorted(folder.rglob("*.safetensors")):
        tensors = safetensors.numpy.load_file(path)
        name = path.relative_to(folder).as_posix()
        shapes[name] = {key: tensors[key].shape for key in sorted(tensors)}
    return {"files": files, "shapes": shapes}


def build(record, folder):
    for name, content in record["files"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content), "utf-8")
    for name, shapes in record["shapes"].items():
        tensors = {key: random_tensor(f"{name}:{key}", shape) for key, shape in shapes.items()}
        safetensors.numpy.save_file(tensors, folder / name, metadata={"format": "pt"})
    return folder


def random_tensor(name, shape):
    """Large enough for every term to count. NumPy promises never to change RandomState's stream."""
    values = 0.2 * np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    is_a_norms_scale = len(shape) == 1 and name.endswith("weight")
    return (values + is_a_norms_scale).astype(np.float32)
