"""Calls on Auto mesh axes, whose shardings XLA's partitioner chooses only after lowering.

deferred.py        lowers a call to a placeholder, and answers the partitioner's callback
labelled.py        the call's arrays, with a label for each axis that may be split
splits.py          how one axis is split over devices, to and from XLA's `HloSharding`
division.py        chooses a split for each label
device_program.py  what one device then runs: its kernels, and the sums between devices
batches.py         for a call that cannot wait, as in an export: XLA splits only its batch axes
shardy.py          the sharding rule that either kind of custom call carries
"""
