import tests.conftest  # noqa: F401  (sets the environment that keeps all traffic on loopback)
