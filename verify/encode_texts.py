"""Encodes a JSON list of texts from stdin with the product's tokenizer. The tokenizer gate runs it in other Pythons."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

from d3_decide.folder import ModelFolder
from d3_decide.inference.tokenizer import Tokenizer

if __name__ == "__main__":
    tokenizer = Tokenizer(ModelFolder.open(Path(sys.argv[1])))
    ids = [tokenizer.encode(text) for text in json.load(sys.stdin)]
    json.dump({"version": version("tokenizers"), "ids": ids}, sys.stdout)
