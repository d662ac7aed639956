"""Matches labels, as people write them, to a question's options."""

import re
from enum import Enum
from typing import Any

from d3_decide.errors import RequestError
from d3_decide.inference.json_values import as_text
from d3_decide.inference.questions import Question
from d3_decide.inference.typed import option_name
from d3_decide.rows import folded
from d3_decide.rows.names import listed

_NO_YES = (("no", "n", "false", "f", "0"), ("yes", "y", "true", "t", "1"))
_WHOLE_NUMBER = re.compile(r"(\d+)[.,]0+")  # as a spreadsheet or pandas may write it


class Classes:
    """A question's options, in its order."""

    def __init__(self, question: Question) -> None:
        self.kind, self.instructions = question.kind, question.instructions
        spelled = question.legend.values() if question.legend else question.options
        self.names = ["no", "yes"] if self.kind == "noul" else list(spelled)
        self._exact = {name: index for index, name in enumerate(self.names)}
        self._loose: dict[str, set[int]] = {}
        # Among levels such as 1 to 5, a place counted from 0 would be mistaken for its neighbour.
        self.takes_places = self.kind == "score" and not any(name.strip().isdecimal() for name in self.names)
        for index, name in enumerate(self.names):
            spellings = _NO_YES[index] if self.kind == "noul" else (name, str(index)) if self.takes_places else (name,)
            for spelling in spellings:
                self._loose.setdefault(folded(spelling), set()).add(index)

    def index(self, label: Any) -> int:
        text = option_name(label) if isinstance(label, Enum) else as_text(label, default=str)
        if text in self._exact:
            return self._exact[text]
        loose = folded(text)
        if loose not in self._loose and (number := _WHOLE_NUMBER.fullmatch(loose)):
            loose = number[1]
        matches = self._loose.get(loose, set())
        if len(matches) == 1:
            return next(iter(matches))
        if matches:
            raise RequestError(f"the label {text!r:.80} fits more than one option; spell it exactly")
        places = f", or their places from 0 to {len(self.names) - 1}" if self.takes_places else ""
        raise RequestError(f"the label {text!r:.80} is none of {listed(self.names)}{places}; correct it or blank it")
