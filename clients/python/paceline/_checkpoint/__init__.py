"""Checkpoints in the sidecars' memory and in folders.

`store` keeps each rank's part, as bytes, in two sidecars. `parts` gives a part its format, `memory`
joins the two for `torch.distributed.checkpoint`, and `folder` writes the same items to files.
"""
