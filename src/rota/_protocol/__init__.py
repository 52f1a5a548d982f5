"""What crosses a connection: messages between server and agent, and the bodies of the HTTP API."""
