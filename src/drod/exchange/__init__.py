"""How a learner's server gets replies from its clients, wherever those are.

A learner puts a `Query` to the `Exchange`, and gets each client's reply or a total. A `Transport` carries the
messages, within this process or to a fleet.
"""
