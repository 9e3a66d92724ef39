"""The forecasts that a study stores, and the curves that they rest on."""
