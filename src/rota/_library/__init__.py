"""What Python programs use: `rota.Executor` and `rota.Client`."""
