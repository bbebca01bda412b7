"""The evaluator, which serves requests through a backend and under guards."""
