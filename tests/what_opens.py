"""The tables of docs/gguf.md, from the code. Run this file to write them into the page."""

import re
from pathlib import Path

from hf_quzo.modeling.gguf.architectures import ARCHITECTURES
from hf_quzo.modeling.gguf.vocabulary import MODELS
from hf_quzo.modeling.gguf.word_splits import word_splits
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS
from hf_quzo.quant.layouts.frozen import frozen_grids

PAGE = Path(__file__).parents[1] / "docs/gguf.md"


def tables():
    lines = ["| architecture | models |", "|---|---|"]
    lines += [f"| `{name}` | {architecture.models} |" for name, architecture in ARCHITECTURES.items()]
    rows = {
        "tensor types that are tuned and multiplied as stored": BLOCK_GRIDS,
        "tensor types that stay packed and frozen": sorted(frozen_grids()),
        "`tokenizer.ggml.model`": MODELS,
        "`tokenizer.ggml.pre`": sorted(word_splits()),
    }
    lines += ["", "| | |", "|---|---|"]
    lines += [f"| {title} | {', '.join(names)} |" for title, names in rows.items()]
    return "\n".join(lines)


def current_page():
    page = PAGE.read_text(encoding="utf-8")
    return re.sub(r"(?s)(<!-- what opens.*?-->\n).*(\n<!-- end -->)", rf"\1\n{tables()}\n\2", page)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
