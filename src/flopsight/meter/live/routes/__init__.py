"""Noticing, without observing a call, that it took another branch of its model.

A `route` is two numbers that are cheap to read from every call. `known_routes` remembers those of
a model. `conditional_weights` adds the matrices that some calls use without calling their module.
"""
