"""From the nodes of a graph to the jobs of a plan."""
