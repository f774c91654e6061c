"""Counting images, video and sound: inputs made up from their sizes, for each kind of model."""
