"""The job's schedule, which the driver and the checks need too."""

EPOCHS, GLOBAL_BATCH_SIZE = 2, 144
CHECKPOINT_EVERY = 20  # steps
