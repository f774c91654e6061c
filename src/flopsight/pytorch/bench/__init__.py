"""The torch side of `bench`."""
