"""The provider's prompt generator, and its folder."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.modeling.weight_files import open_weights
from hf_quzo.quant.randomness import Stream
from hf_quzo.storage import recover, write_json, writing_folder

RECORD_FILE, WEIGHTS_FILE = "generator.json", "generator.safetensors"
FORMAT_VERSION = 1


class PromptGenerator(nn.Module):
    """p = L_U·GELU(L_D·(mean of the input's embeddings + A·z)), read by the model as `tokens` soft tokens.

    A is fixed. Both linear layers work in units of the embeddings' spread, so that one learning rate suits all models.

    Args:
        width: Of the model's embeddings.
        tokens: Soft tokens in a prompt.
        dimensions: Of z.
        bottleneck: Between the two layers.

    Example:
        ```python
        generator = PromptGenerator.load("generator")
        ```
    """

    projection: Tensor
    spread: Tensor

    def __init__(self, width: int, tokens: int = 10, dimensions: int = 500, bottleneck: int = 256) -> None:
        super().__init__()
        self.sizes = {"width": width, "tokens": tokens, "dimensions": dimensions, "bottleneck": bottleneck}
        self.tokens = tokens
        self.base: dict[str, Any] = {}  # the model that it was trained for
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, tokens * width)
        self.z0 = nn.Parameter(torch.zeros(dimensions))
        self.register_buffer("projection", torch.zeros(width, dimensions))
        self.register_buffer("spread", torch.ones(()))

    @classmethod
    @torch.no_grad()
    def for_model(cls, model: Any, seed: int = 0, **sizes: int) -> "PromptGenerator":
        """An untrained generator, whose prompts lie near some of the model's own tokens."""
        embed, stream = model.get_input_embeddings(), Stream(seed, "generator")
        common = stream.permutation(min(embed.num_embeddings, 5000)).to(embed.weight.device)
        sample = embed(common).float().cpu()
        generator = cls(sample.shape[1], **sizes)
        generator.spread.copy_(sample.std())
        for matrix, size in ((generator.projection, 1), (generator.down.weight, 1), (generator.up.weight, 0.3)):
            matrix.copy_(stream.normal(matrix.shape) * size / matrix.shape[1] ** 0.5)
        generator.down.bias.zero_()
        generator.up.bias.copy_(sample[: generator.tokens].flatten() / generator.spread)
        return generator.to(embed.weight.device)

    def forward(self, mean_embeddings: Tensor, z: Tensor) -> Tensor:
        hidden = nn.functional.gelu(self.down(mean_embeddings / self.spread + self.projection @ z))
        return self.spread * self.up(hidden).view(len(mean_embeddings), self.tokens, -1)

    def save(self, folder: str | Path) -> None:
        with writing_folder(folder) as draft:
            save_file({name: tensor.cpu() for name, tensor in self.state_dict().items()}, draft / WEIGHTS_FILE)
            write_json(draft / RECORD_FILE, {"format_version": FORMAT_VERSION, "sizes": self.sizes, "base": self.base})

    @classmethod
    def load(cls, folder: str | Path) -> "PromptGenerator":
        recover(folder := Path(folder).expanduser())
        path = folder / RECORD_FILE
        if not path.is_file():
            raise QuZOError(f"{folder} holds no {RECORD_FILE}. Give a folder from `quzo cbp pretrain`.")
        try:
            record = json.loads(path.read_bytes())
            check_format_version(record.get("format_version"), FORMAT_VERSION, str(path))
            generator, file = cls(**record["sizes"]), open_weights(Path(folder, WEIGHTS_FILE))
            generator.load_state_dict({name: file.get_tensor(name) for name in file.keys()})
            generator.base = record["base"]
        except QuZOError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise QuZOError(f"The generator in {folder} is damaged ({error}). Restore it from a copy.") from None
        return generator
