"""Models that run on a Ray cluster. Ray places the ranks, carries calls and notices deaths."""
