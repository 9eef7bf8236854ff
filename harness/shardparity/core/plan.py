"""Pickled pipelined models of release 0.1.0 name this path."""

from shardparity.config.plan import Plan as Plan
