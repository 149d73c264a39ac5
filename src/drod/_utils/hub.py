"""Downloads from the Hugging Face hub."""

from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError


def hub_file(repository: str, file: str, kind: str, display: Display, hint: str) -> Path:
    """The cached path of `file`, downloaded if needed. The repository's `kind` is `model` or `dataset`."""
    import huggingface_hub

    try:
        # Looking here first keeps every run but the first off the network.
        if isinstance(
            cached := huggingface_hub.try_to_load_from_cache(repository, file, repo_type=kind), str
        ):
            return Path(cached)
        display.note(f"Downloading {file} of {repository} from huggingface.co.")
        return Path(huggingface_hub.hf_hub_download(repository, file, repo_type=kind))
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between its versions
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise DrodError(f"Cannot download {repository} from huggingface.co ({cause}).\n{hint}") from error
