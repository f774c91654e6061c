"""Reading the `.xplane.pb` profiles of XLA, as JAX and TensorFlow save them."""
