"""Ray: joining a cluster, sending run folders to it, and the workers of one run on it."""
