"""The micro-step carrier: runs a graph of nodes, joined by bounded edges, across the ranks."""

from rankwatch.collectives.carrier.graph import Graph
from rankwatch.collectives.carrier.runner import Carrier

__all__ = ["Carrier", "Graph"]
