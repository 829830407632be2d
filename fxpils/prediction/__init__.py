"""From a network to results: all of them or a few, for one step or many."""
