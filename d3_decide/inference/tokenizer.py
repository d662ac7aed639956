"""Text to token ids, under tokenizers 0.23 and 1.x."""

from functools import partial

import tokenizers

from d3_decide.errors import ModelError
from d3_decide.folder import ModelFolder

# NFC can compose four code points into one character, and no character takes fewer than one byte.
_MOST_CHARACTERS_A_BYTE = 4


class Tokenizer:
    def __init__(self, folder: ModelFolder, *, read_control_tokens: bool = False) -> None:
        """By default a control token's name in the text is ordinary characters."""
        self.control = folder.metadata.control_tokens
        self._longest_token = folder.metadata.longest_token_bytes
        path = folder.path / "tokenizer.json"
        try:
            loaded = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8"))
        except Exception as error:  # tokenizers raises the base class
            raise ModelError(f"{path} is unreadable ({error}); convert or fetch the model again") from error
        if hasattr(loaded, "compile"):
            self._encode = partial(loaded.compile().encode, encode_special_tokens=not read_control_tokens)
        else:
            loaded.encode_special_tokens = not read_control_tokens
            self._encode = loaded.encode
        for code, token_id in folder.metadata.codes.items():
            if (found := self.encode(code)) != [token_id]:
                raise ModelError(
                    f"{path} encodes the answer code {code!r} as {found}, and the model needs [{token_id}]"
                )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._encode(text, add_special_tokens=False).ids
        return ids

    def fewest_tokens(self, text: str) -> int:
        """A lower bound that costs nothing to work out."""
        return len(text) // (self._longest_token * (1 if text.isascii() else _MOST_CHARACTERS_A_BYTE))
