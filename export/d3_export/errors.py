class ExportError(ValueError):
    """A checkpoint is damaged, or describes a model that the graphs would run wrongly."""
