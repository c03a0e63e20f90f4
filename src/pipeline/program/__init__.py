"""One traced `Program`: its traversal, its passes and its compilation."""
