"""The variables by which a command inside a job reaches the pool as that job."""

TOKEN = "ROTA_JOB_TOKEN"
POOL = "ROTA_JOB_POOL"
"""JSON: the server's `addresses` and `ca`, or its `socket`, as this node knows them."""
HOME = "ROTA_JOB_HOME"
"""What ROTA_HOME was at the start. A script that changes it means another pool or another person."""
VARIABLES = (TOKEN, POOL, HOME)
