"""`paceline.elastic.Loop`, a training loop that resumes from checkpoints.

`loop` has the public class. `data` and `gradients` make its steps exact, and `guard` notices state
that it was not given. `keeper` decides when to make checkpoints, and which one to restore.
`objects` gives the program's objects as a state, and `snapshot` turns that into a checkpoint's
items and back. `ranks` has the loop's own collectives. `watch` and `exits` tell the sidecar what
it cannot see of ranks whose gradients go over another backend.
"""
