"""One module for each command, with a ``parser()`` and a ``run(args)``, and the flags that they share."""
