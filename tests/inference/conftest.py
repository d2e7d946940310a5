import itertools
import json
import shutil

import pytest


@pytest.fixture(scope="session")
def plain_folder(models, tmp_path_factory):
    """The tiny BERT, as transformers would have it."""
    folder = tmp_path_factory.mktemp("plain") / "model"
    models("bert").save(folder, "huggingface")
    return folder


@pytest.fixture
def sentence_folder(plain_folder, tmp_path):
    """Makes a sentence-transformers folder with no weights of its own, in the older layout."""
    numbers = itertools.count()

    def make(kinds=("Pooling", "Normalize"), pooling=None, **files):
        folder = shutil.copytree(plain_folder, tmp_path / f"model{next(numbers)}")
        modules = [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{kind}" if n else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for n, kind in enumerate(["Transformer", *kinds])
        ]
        files |= {
            "modules": modules,
            "1_Pooling/config": {"word_embedding_dimension": 32, **(pooling or {})},
        }
        for name, content in files.items():
            path = folder / f"{name}.json"
            if path.exists():
                content = json.loads(path.read_text()) | content
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(content))
        return folder

    return make
