"""Prices and rehearses `capture`. Training from its store is planned and rehearsed as any other run is."""
