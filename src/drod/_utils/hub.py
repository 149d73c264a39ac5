"""Downloads from the Hugging Face hub."""

from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError

REVISIONS = {
    "timm/mobilenetv2_100.ra_in1k": "5afa12513b048c79b9147a5d210e9bdc50035481",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
"""The commit of the weights that drod chooses or recommends, so that a later upload changes no run."""


def hub_file(repository: str, file: str, kind: str, display: Display, hint: str) -> Path:
    """The cached path of `file`, downloaded if needed. The repository's `kind` is `model` or `dataset`."""
    import huggingface_hub

    revision = REVISIONS.get(repository)
    try:
        # Looking here first keeps every run but the first off the network.
        cached = huggingface_hub.try_to_load_from_cache(repository, file, repo_type=kind, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        display.note(f"Downloading {file} of {repository} from huggingface.co.")
        return Path(huggingface_hub.hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between its versions
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise DrodError(f"Cannot download {repository} from huggingface.co ({cause}).\n{hint}") from error
