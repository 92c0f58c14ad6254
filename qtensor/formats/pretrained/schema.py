"""What identifies a folder from `save_pretrained`, and its version."""

from typing import Any

from ...io.checksums import LaterVersionError
from ...models.hf.loading import QUANT_METHOD

FORMAT, VERSION = "qtensor save_pretrained", 1
SETTINGS = {"quant_method": QUANT_METHOD, "version": VERSION}  # config.json's quantization_config
CHECKSUMS = "qtensor.checksums"  # in each file's metadata


def check_version(settings: dict[str, Any]) -> None:
    if (version := settings.get("version")) not in range(1, VERSION + 1):
        raise LaterVersionError(
            f"The quantization_config has format version {version!r}, and this qtensor reads up to version {VERSION}. "
            "Upgrade qtensor."
        )
