"""The code that one worker runs: the stages from an id to a batch, and the tasks that call them."""
