"""What a lane's workers have registered, with the files that this frontend has fetched from them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dynamo._core import ModelDeploymentCard


@dataclass(frozen=True)
class ModelCard:
    folder: Path
    """The model's config and tokenizer."""
    checksums: tuple[str, ...]
    """Of those files."""
    chat_template: str | None
    """The text of `--chat-template`."""

    @classmethod
    def read(cls, card: ModelDeploymentCard) -> Self:
        fields = json.loads(card.to_json_str())
        parts = ("model_info", "tokenizer", "prompt_formatter", "gen_config")
        files = [file for part in parts for file in (fields.get(part) or {}).values()]
        chat_template = None
        for template in (fields.get("chat_template_file") or {}).values():
            if template["is_custom"]:
                chat_template = Path(template["file"]["path"]).read_text("utf-8")
            else:
                files.append(template["file"])
        return cls(
            folder=Path(card.local_dir()),
            checksums=tuple(file["checksum"] for file in files),
            chat_template=chat_template,
        )
