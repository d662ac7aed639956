"""The model store: finds a model by name or folder, and fetches, converts and checks it on first use."""

from d3_decide.store.local.places import home
from d3_decide.store.lookup import locate, locate_twin, needs_fetching, prepare
from d3_decide.store.published import MODEL_NAMES, SIZES, TINY_MODELS

__all__ = ["MODEL_NAMES", "SIZES", "TINY_MODELS", "home", "locate", "locate_twin", "needs_fetching", "prepare"]
