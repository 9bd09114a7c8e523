"""Fetches a model's config, tokenizer and safetensors files from Hugging Face, and never its code or pickles."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from layerdiff.errors import InputError

_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]


def cached_folder(model_id: str) -> Path | None:
    try:
        config = huggingface_hub.try_to_load_from_cache(model_id, "config.json")
    except errors.HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def download(model_id: str) -> Path:
    try:
        # One request, which is not retried: with no network, a download would go on trying for minutes.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(model_id, "config.json"))
        return Path(huggingface_hub.snapshot_download(model_id, allow_patterns=_FILES, ignore_patterns="*/*"))
    except Exception as error:  # the hub's errors come from several libraries and share no base class
        raise InputError(_refusal(model_id, error)) from error


def _refusal(model_id: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{model_id} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{model_id} is not a file or folder here, and Hugging Face shows no model of that name. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        return f"{model_id} has no config.json. If it holds GGUF files, download one and pass that file."
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return (
        f"{model_id} is not a file or folder here, is not whole in the cache, and could not be fetched from Hugging "
        f"Face ({cause:.200}). Check the spelling, the network and the free space."
    )
