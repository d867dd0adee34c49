"""The model as pure functions over explicit pytrees."""
