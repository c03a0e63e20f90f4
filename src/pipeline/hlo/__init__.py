"""From a compiled program to its collectives, memory and source lines."""
