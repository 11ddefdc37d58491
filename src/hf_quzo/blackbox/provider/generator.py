"""The provider's prompt generator, and its folder."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_quzo.blackbox.pool import POOL_FILE, save_pool
from hf_quzo.blackbox.protocol import PublicText
from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.structure import top_stack_of
from hf_quzo.modeling.weight_files import open_weights
from hf_quzo.quant.randomness import Stream
from hf_quzo.storage import recover, write_json, writing_folder

RECORD_FILE = "generator.json"
WEIGHTS_FILE = "generator.safetensors"
FORMAT_VERSION = 2
OPEN_GATE = 1.15  # where GELU is 1
RANDOM_AXIS = 0.04  # the size of an untrained axis's prompt, against that of the hidden states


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

    layout = "prefix"
    projection: Tensor
    spread: Tensor

    def __init__(self, width: int, tokens: int = 10, dimensions: int = 500, bottleneck: int = 256) -> None:
        super().__init__()
        self.sizes = {"width": width, "tokens": tokens, "dimensions": dimensions, "bottleneck": bottleneck}
        self.tokens = tokens
        self.base: dict[str, Any] = {}  # the model that it was trained for
        self.down = nn.Linear(width, bottleneck)
        self.up = nn.Linear(bottleneck, tokens * width)
        self.z0 = nn.Parameter(torch.zeros(dimensions))
        self.register_buffer("projection", torch.zeros(width, dimensions))
        self.register_buffer("spread", torch.ones(()))

    @classmethod
    @torch.no_grad()
    def for_model(cls, model: Any, seed: int = 0, **sizes: int) -> "PromptGenerator":
        """An untrained generator, whose prompts lie near some of the model's own tokens.

        Args:
            model: A causal model.
            seed: For the first weights.
            sizes: The constructor's arguments, but for `width`.
        """
        embed = model.get_input_embeddings()
        stream = Stream(seed, "generator")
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
        """The prompts, as (inputs, tokens, width).

        Args:
            mean_embeddings: (inputs, width), each input's mean token embedding.
            z: The user's vector.
        """
        hidden = nn.functional.gelu(self.down(mean_embeddings / self.spread + self.projection @ z))
        return self.spread * self.up(hidden).view(len(mean_embeddings), self.tokens, -1)

    def save(self, folder: str | Path, public_texts: list[PublicText] | None = None) -> None:
        """Write the generator, in place of any other in the folder.

        Args:
            folder: Its other files stay.
            public_texts: To publish with it.
        """
        earlier_pool = Path(folder, POOL_FILE).expanduser()
        with writing_folder(folder, lambda _: [earlier_pool]) as draft:
            if public_texts:
                save_pool(public_texts, draft)
            save_file({name: tensor.cpu() for name, tensor in self.state_dict().items()}, draft / WEIGHTS_FILE)
            version = 1 if self.layout == "prefix" else FORMAT_VERSION  # so that earlier releases open what they can
            record = {"format_version": version, "layout": self.layout, "sizes": self.sizes, "base": self.base}
            write_json(draft / RECORD_FILE, record)

    @classmethod
    def load(cls, folder: str | Path) -> "PromptGenerator":
        """Open a generator of either layout.

        Args:
            folder: From `pretrain` or `save`.
        """
        folder = Path(folder).expanduser()
        recover(folder)
        path = folder / RECORD_FILE
        if not path.is_file():
            raise QuZOError(f"{folder} holds no {RECORD_FILE}. Give a folder from `quzo cbp pretrain`.")
        try:
            record = json.loads(path.read_bytes())
            check_format_version(record.get("format_version"), FORMAT_VERSION, str(path))
            kind = LAYOUTS[record.get("layout", "prefix")]
            generator = kind(**record["sizes"])
            file = open_weights(folder / WEIGHTS_FILE)
            generator.load_state_dict({name: file.get_tensor(name) for name in file.keys()})
            generator.base = record["base"]
        except QuZOError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise QuZOError(f"The generator in {folder} is damaged ({error}). Restore it from a copy.") from None
        return generator


class DeepPromptGenerator(PromptGenerator):
    """p = L_U·(z ⊙ GELU(L_D·mean of the input's embeddings)), added to the inputs of some of the model's blocks.

    z0 is 0, under which the model is exactly its own self. Each axis of z has a column of L_U and a gate of its own,
    and stage 1 gives the first axes a task each. The others stay random.

    Args:
        width: Of the model's hidden states.
        tokens: Rows of a prompt, one for each block that it steers.
        dimensions: Of z.
        first_block: The lowest of those blocks.

    Example:
        ```python
        generator = DeepPromptGenerator.for_model(model)
        ```
    """

    layout = "deep"
    block_spreads: Tensor

    def __init__(self, width: int, tokens: int, dimensions: int = 500, first_block: int = 0) -> None:
        nn.Module.__init__(self)
        self.sizes = {"width": width, "tokens": tokens, "dimensions": dimensions, "first_block": first_block}
        self.tokens = tokens
        self.first_block = first_block
        self.base = {}
        self.down = nn.Linear(width, dimensions)
        self.up = nn.Linear(dimensions, tokens * width, bias=False)
        self.register_buffer("z0", torch.zeros(dimensions))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("block_spreads", torch.ones(tokens, 1))

    @classmethod
    @torch.no_grad()
    def for_model(cls, model: Any, seed: int = 0, **sizes: int) -> "PromptGenerator":
        """An untrained one for the middle blocks. Lower ones steer weakly, and higher ones move all rows alike.

        Args:
            model: A causal model.
            seed: For the first weights.
            sizes: The constructor's arguments, but for `width`.
        """
        depth = len(find_blocks(model) or ())
        middle = {"first_block": depth // 3, "tokens": math.ceil(0.75 * depth) - depth // 3}
        embed = model.get_input_embeddings()
        stream = Stream(seed, "generator")
        common = stream.permutation(min(embed.num_embeddings, 5000)).to(embed.weight.device)
        states = top_stack_of(model)(input_ids=common[None, :32], output_hidden_states=True).hidden_states
        generator = cls(states[0].shape[2], **(middle | sizes))
        steered = torch.cat(states[generator.first_block :][: generator.tokens]).float()
        generator.block_spreads.copy_(steered.square().mean(2).sqrt().median(1, keepdim=True).values)
        generator.spread.copy_(embed(common).float().std())
        generator.down.weight.zero_()
        generator.down.bias.fill_(OPEN_GATE)
        generator.up.weight.copy_(RANDOM_AXIS * stream.normal(generator.up.weight.shape))
        return generator.to(embed.weight.device)

    @torch.no_grad()
    def clear(self, axes: list[int]) -> None:
        """Before training, or what was random in an axis would stay in it as noise.

        Args:
            axes: Those of z that will be trained.
        """
        self.up.weight[:, axes] = 0

    def forward(self, mean_embeddings: Tensor, z: Tensor) -> Tensor:
        """The prompts, as (inputs, steered blocks, width).

        Args:
            mean_embeddings: (inputs, width), each input's mean token embedding.
            z: One vector, or one for each input.
        """
        gates = nn.functional.gelu(self.down(mean_embeddings / self.spread / self.down.in_features**0.5))
        return self.block_spreads * self.up(z * gates).view(len(mean_embeddings), self.tokens, -1)


LAYOUTS: dict[str, type[PromptGenerator]] = {"deep": DeepPromptGenerator, "prefix": PromptGenerator}
