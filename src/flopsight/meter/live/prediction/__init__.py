"""Predicting the rates of the calls that were not observed, with a margin of error.

`pricing` takes them from the model's config if the observed calls agree with it. Otherwise each of
the model's branches has a `cost_formula`, which `rate_fit` fits to the observed calls.
"""
