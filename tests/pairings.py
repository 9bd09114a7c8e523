"""What the tests of matching share."""

import numpy as np

from disguises import INPUTS, nodes_of
from engines.densities import role_of
from engines.plain_engine import varied_calls

CALLS = varied_calls(512, lengths=(13, 5, 1, 1))
HEAD_SIZE = 32


def pairs(report):
    return {each.label: each.node for each in report.pairing if each.node}


def left_out(report):
    return {each.label: each.reason for each in report.pairing if not each.node}


def keep(dump, wanted):
    return {name: values for name, values in dump.items() if name in INPUTS or wanted(name)}


def assert_all_paired(report, truth, dump):
    """A cache holds the same values as the node before it, so either pairing of the two is right."""
    assert pairs(report).keys() == truth.keys(), str(report)
    found = {truth[label]: node for label, node in pairs(report).items()}
    assert not {name: node for name, node in found.items() if not np.array_equal(dump[name], dump[node])}


def assert_agrees(report, dump):
    assert report.verdict == "agrees", str(report)
    assert [node.name for node in report.nodes] == nodes_of(dump), str(report)


def fused(dump, roles, join):
    trace = keep(dump, lambda name: role_of(name) not in roles)
    return trace | {f"fused{layer}": join([dump[f"layers.{layer}.{role}"] for role in roles]) for layer in range(4)}
