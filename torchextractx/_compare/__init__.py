"""`compare`: run a step on two models, and name the modules whose own code computes otherwise.

No fixed tolerance can do that, since sound rounding adds up with depth to more than most faults.

1. `recording.py` keeps the other model's values and gradients at every module's edges.
2. `following.py` runs the reference. At each edge it notes its own tensor, and goes on with the
   recorded one. So errors do not add up, and a row describes only the code since the last edge.
3. `verdict.py` does that again with those tensors shaken, to learn how far rounding moves each row.
4. `report.py` shows the result.
"""
