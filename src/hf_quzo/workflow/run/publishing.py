"""Pushes a finished run from its folder, so that a push that failed can be repeated without the model in memory."""

from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import create_repo

from hf_quzo.card_file import README, SPARE_CARD, is_our_card
from hf_quzo.training import QuZOConfig
from hf_quzo.training.hub import Repository, Upload, model_files
from hf_quzo.workflow.files.output import RESULTS_FILE


def push_run(folder: Path, results: dict[str, Any], config: QuZOConfig) -> str:
    """Returns the commit's address."""
    cards = [name for name in results["files"] if name in (README, SPARE_CARD)]
    names = [name for name in model_files(results["files"]) if name not in cards]
    card = next(((folder / name).read_text(encoding="utf-8") for name in cards if is_our_card(folder / name)), None)
    name = config.hub_model_id or folder.absolute().name
    try:
        address = create_repo(name, token=config.hub_token, private=config.hub_private_repo, exist_ok=True)
        repository = Repository(address.repo_id, config.hub_token, config.hub_revision)
        return repository.push(Upload(folder, [*names, RESULTS_FILE], folder, card), "End of training").commit_url
    except (OSError, httpx2.HTTPError) as error:
        cause = " ".join(str(error).split())
        raise OSError(
            f"The push to {name} failed. The run is saved in {folder}: repeat the command to push it without "
            f"training again. ({cause})"
        ) from error
