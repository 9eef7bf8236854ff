"""A pipeline for any model, without tracing.

Every stage runs the model's own `forward`. The modules that own weights are its *units*. A stage
executes the calls to its own units and writes what they did on a *tape*. It replays the earlier stages'
calls from the tape that it received, and stops at the first call that belongs to a later stage. The code
between calls (masks, positions, the loss) is the *glue*. It is the model's own, so it cannot drift.

One run of the model gives the order of the units, which is cut into stages. Only tensors that are still needed travel
to the next stage, and `ScheduleGPipe` orders the micro-batches. The last stage runs the head and the loss once on the
whole batch, and broadcasts the output. The backward pass sums the gradients of weights that several stages hold.
"""
