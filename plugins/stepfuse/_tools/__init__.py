"""The ``stepfuse`` command. Importing the core never imports this."""
