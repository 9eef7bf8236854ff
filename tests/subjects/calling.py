"""Calls a function of the tests in worker processes."""

from pkgutil import resolve_name

from shardparity.processes.remote import Remote
from shardparity.workers import RANK


class Caller:
    def call(self, function, *arguments):
        return function(*arguments)


def call(pool, function, *arguments):
    return pool.run(Remote("calling:Caller"), lambda caller: caller.call(function, *arguments), 120)


def connect(pool):
    pool.run(RANK, lambda rank: rank.connect(pool.folder, pool.size, "cpu"), 300)
    return pool


def by_name(name):
    """For a module that the caller is not to import."""
    return resolve_name(name)()
