"""Python calls as bytes. Only processes of the user who made a call ever unpickle it or its answer."""
