"""Tools that change how a model runs without editing it: taps, loss injection, feature
extraction, and the statistics that a layer logs."""
