"""The recipe that the docs give for an exported model."""

import re

from tests import toy


def documented_classifier(file):
    blocks = re.findall(r"```python\n(.*?)```", (toy.REPOSITORY / "docs/deploying.md").read_text(), re.S)
    (recipe,) = (code for code in blocks if "onnxruntime" in code)
    names = {}
    exec(recipe.replace("runs/demo/model.onnx", str(file)), names)
    return names["classify"]
