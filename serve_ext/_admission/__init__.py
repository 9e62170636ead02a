"""Budgets and priorities: under overload, which waiting request is served next."""
