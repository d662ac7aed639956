"""The oracle: Decision 3.0 on torch and transformers, run the way the vendor runs it.

It shares no code with d3_decide, so a fault in one cannot hide in the other. It is not part of the wheel.
"""

from d3_reference.model import Probabilities, Reference, load_tokenizer

__all__ = ["Probabilities", "Reference", "load_tokenizer"]
